{{/*
trustedNodes as JSON: {} for all nodes, else the "keys" of which a node needs one, and perhaps a "value". The control
plane's label stands also for RKE's spelling, and comes with the "taints" that distributions put there. `master` has
to be asked for, since the API server warns of it at every install.
*/}}
{{- define "nodebaton.trust" -}}
{{- $text := toString .Values.trustedNodes -}}
{{- $name := "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?" -}}
{{- $prefix := `(node-role|([a-z0-9-]+\.)*node-restriction)\.kubernetes\.io` -}}
{{- $roles := list "node-role.kubernetes.io/control-plane" "node-role.kubernetes.io/master" "node-role.kubernetes.io/controlplane" -}}
{{- if eq $text "all" -}}
{}
{{- else if not (regexMatch (printf "^%s/%s(=(%s)?)?$" $prefix $name $name) $text) -}}
{{- fail (printf "trustedNodes is %q, but must be \"all\", or a LABEL or LABEL=VALUE that a kubelet cannot give itself. Use a label that begins with node-restriction.kubernetes.io/ or node-role.kubernetes.io/" $text) -}}
{{- else if contains "=" $text -}}
{{- $parts := splitList "=" $text -}}
{{- dict "keys" (list (first $parts)) "value" (last $parts) | toJson -}}
{{- else if has $text $roles -}}
{{- $keys := ternary (without $roles "node-role.kubernetes.io/master") (list $text) (eq $text (first $roles)) -}}
{{- dict "keys" $keys "taints" (concat $roles (list "node-role.kubernetes.io/etcd" "CriticalAddonsOnly")) | toJson -}}
{{- else -}}
{{- dict "keys" (list $text) | toJson -}}
{{- end -}}
{{- end }}

{{/* Takes the root. */}}
{{- define "nodebaton.nodeSelector" -}}
{{- toYaml (merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict)) -}}
{{- end }}

{{/*
The required node affinity as JSON: that of the values, narrowed to the trusted nodes or to the others. Takes "root",
and "trusted" unless any node will do. It is {} if nothing is required.
*/}}
{{- define "nodebaton.requiredAffinity" -}}
{{- $given := (((.root.Values.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution) | default dict | deepCopy -}}
{{- $trust := include "nodebaton.trust" .root | fromJson -}}
{{- if and $trust (hasKey . "trusted") -}}
{{- $ours := list -}}
{{- range $trust.keys -}}
{{- if hasKey $trust "value" -}}
{{- $ours = append $ours (dict "key" . "operator" (ternary "In" "NotIn" $.trusted) "values" (list $trust.value)) -}}
{{- else -}}
{{- $ours = append $ours (dict "key" . "operator" (ternary "Exists" "DoesNotExist" $.trusted)) -}}
{{- end -}}
{{- end -}}
{{- /* Terms are alternatives, so each gets the conditions. A trusted node meets any one of them, and another node all. */ -}}
{{- $terms := list -}}
{{- range $term := $given.nodeSelectorTerms | default (list dict) -}}
{{- range ternary (chunk 1 $ours) (list $ours) $.trusted -}}
{{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat ($term.matchExpressions | default list) .)) -}}
{{- end -}}
{{- end -}}
{{- $given = dict "nodeSelectorTerms" $terms -}}
{{- end -}}
{{- toJson $given -}}
{{- end }}

{{/* The tolerations of an agent. Takes "root" and "trusted". */}}
{{- define "nodebaton.tolerations" -}}
{{- $all := dict "operator" "Exists" -}}
{{- $given := hasKey .root.Values "tolerations" | ternary .root.Values.tolerations (list $all) | default list -}}
{{- if and .trusted (not (has $all $given)) -}}
{{- range (include "nodebaton.trust" .root | fromJson).taints -}}
{{- $given = append $given (dict "key" . "operator" "Exists") -}}
{{- end -}}
{{- end -}}
{{- toYaml (uniq $given) -}}
{{- end }}

{{/* The required affinity as the field of a pod, or nothing. It is added to the affinity in "base", if that is given. */}}
{{- define "nodebaton.affinity" -}}
{{- $affinity := .base | default dict | deepCopy -}}
{{- with include "nodebaton.requiredAffinity" . | fromJson -}}
{{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) "requiredDuringSchedulingIgnoredDuringExecution" .) -}}
{{- end -}}
{{- with $affinity }}{{ toYaml (dict "affinity" .) }}{{ end -}}
{{- end }}

{{/*
What is in the cluster now, as JSON: the number of "nodes", the names of those that get a "trusted" agent, and the
keys of the NoExecute "taints" on all. Takes the root. `helm template` sees no nodes.
*/}}
{{- define "nodebaton.census" -}}
{{- $nodes := (lookup "v1" "Node" "" "").items | default list -}}
{{- $terms := (include "nodebaton.requiredAffinity" (dict "root" . "trusted" true) | fromJson).nodeSelectorTerms | default (list dict) -}}
{{- $selector := list -}}
{{- range $key, $value := include "nodebaton.nodeSelector" . | fromYaml -}}
{{- $selector = append $selector (dict "key" $key "operator" "In" "values" (list $value)) -}}
{{- end -}}
{{- $trusted := dict -}}
{{- $taints := dict -}}
{{- range $node := $nodes -}}
{{- $facts := merge (dict "metadata.name" $node.metadata.name) ($node.metadata.labels | default dict) -}}
{{- range $terms -}}
{{- $fits := true -}}
{{- range concat $selector (.matchExpressions | default list) (.matchFields | default list) -}}
{{- $fits = and $fits (include "nodebaton.meets" (dict "facts" $facts "requirement" .) | eq "true") -}}
{{- end -}}
{{- if $fits }}{{ $_ := set $trusted $node.metadata.name true }}{{ end -}}
{{- end -}}
{{- range ($node.spec).taints -}}
{{- if eq .effect "NoExecute" }}{{ $_ := set $taints .key true }}{{ end -}}
{{- end -}}
{{- end -}}
{{- dict "nodes" (len $nodes) "trusted" (keys $trusted | sortAlpha) "taints" (keys $taints | sortAlpha) | toJson -}}
{{- end }}

{{/* Whether a node's "facts" meet one "requirement" of a node selector term. */}}
{{- define "nodebaton.meets" -}}
{{- $exists := hasKey .facts .requirement.key -}}
{{- $value := get .facts .requirement.key -}}
{{- $values := .requirement.values | default list -}}
{{- $listed := and $exists (has $value $values) -}}
{{- $difference := sub (atoi $value) (first $values | toString | atoi) -}}
{{- get (dict "Exists" $exists "DoesNotExist" (not $exists) "In" $listed "NotIn" (not $listed)
  "Gt" (and $exists (gt $difference 0)) "Lt" (and $exists (lt $difference 0))) .requirement.operator -}}
{{- end }}
