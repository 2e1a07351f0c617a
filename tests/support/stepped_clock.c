/* Preloaded into a process, it adds to the wall clock the seconds that the file CLOCK_STEP_FILE holds. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
  int outcome = syscall(SYS_clock_gettime, clock, time);
  FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_STEP_FILE"), "r") : NULL;
  long step;
  if (file) {
    if (fscanf(file, "%ld", &step) == 1) time->tv_sec += step;
    fclose(file);
  }
  return outcome;
}
