# shellcheck shell=bash
# An image of seven real servers, unmodified, on which the tests try `nodebaton inject` with no options.

SERVERS_IMAGE=localhost/servers:lab
TRAEFIK_VERSION=3.7.1

load_servers_image() {
  prepare_servers_image
  load_root "$SERVERS_IMAGE" "$CACHE/$(servers_cache_name)/root"
}

prepare_servers_image() { cached "$(servers_cache_name)" get_servers; }
servers_cache_name() { echo "servers-$TRAEFIK_VERSION-$(sha256 "$LIB/lab/SlowServer.java" | cut -c1-8)"; }

get_servers() {
  local root=$1/root url=https://github.com/traefik/traefik/releases/download/v$TRAEFIK_VERSION/traefik_v$TRAEFIK_VERSION
  need_packages "${SERVER_PACKAGES[@]}"
  say "Fetching Traefik $TRAEFIK_VERSION"
  from_conda "$1" "traefik=$TRAEFIK_VERSION" ||
    from_archive "$1" "${url}_linux_$(go_architecture).tar.gz" "${url}_checksums.txt" traefik
  umask 022
  copy_programs "$root" /usr/sbin/{nginx,haproxy,unbound} /usr/bin/{caddy,prometheus-node-exporter} "$1/bin/traefik"
  quietly jlink --add-modules jdk.httpserver --no-header-files --no-man-pages --output "$root/opt/java"
  quietly javac -d "$root/opt/server" "$LIB/lab/SlowServer.java"
  copy_libraries "$root" "$root"/opt/java/{bin/java,lib/*.so,lib/server/*.so}
  rm -r "${1:?}"/{bin,conda} 2>/dev/null || true
}
