/* The least daemon that binds a port. It notes the time of its first and its last step. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void say_ready(const char *name) {
  struct sockaddr_un shim = {AF_UNIX};
  strncpy(shim.sun_path + 1, name + 1, sizeof shim.sun_path - 2);
  sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "READY=1", 7, 0, (struct sockaddr *)&shim,
         offsetof(struct sockaddr_un, sun_path) + strlen(name));
}

int main(int count, char **words) {
  long long born = now();
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTERM);
  sigprocmask(SIG_BLOCK, &stop, NULL);
  struct sockaddr_in address = {AF_INET, htons(atoi(words[count - 1])), {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  /* An earlier figure may have left the port in TIME_WAIT. */
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
  if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return 1;
  int journal = open("journal", O_WRONLY | O_CREAT | O_APPEND, 0600);
  dprintf(journal, "%lld\n", born);
  if (getenv("NOTIFY_SOCKET")) say_ready(getenv("NOTIFY_SOCKET"));
  sigwaitinfo(&stop, NULL);
  dprintf(journal, "%lld\n", now());
  _exit(0);
}
