// bind PORT SOCKETS: with that many sockets open, calls out as a DNS forwarder does, and prints the median microseconds.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { QUERIES = 2000 };

static int bound(int port) {
  int fd = socket(AF_INET, SOCK_DGRAM, 0), on = 1;
  struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
  close(fd);
  return -1;
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *one, const void *other) {
  return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

int main(int count, char **arguments) {
  static double took[QUERIES];
  struct rlimit files;
  if (count != 3 || getrlimit(RLIMIT_NOFILE, &files) != 0) return 2;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  int server = bound(atoi(arguments[1]));
  struct sockaddr_in to = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}}, from;
  for (int open = 0; open < atoi(arguments[2]); open++)
    if (socket(AF_INET, SOCK_DGRAM, 0) < 0) return 1;
  for (int query = 0; query < QUERIES;) {
    char byte = 0;
    socklen_t length = sizeof from;
    double start = microseconds();
    int client = bound(40000 + rand() % 20000);
    if (client < 0) continue;
    if (sendto(client, &byte, 1, 0, (struct sockaddr *)&to, sizeof to) != 1) return 1;
    recvfrom(server, &byte, 1, 0, (struct sockaddr *)&from, &length);
    sendto(server, &byte, 1, 0, (struct sockaddr *)&from, length);
    recv(client, &byte, 1, 0);
    close(client);
    took[query++] = microseconds() - start;
  }
  qsort(took, QUERIES, sizeof *took, compare);
  printf("%f\n", took[QUERIES / 2]);
}
