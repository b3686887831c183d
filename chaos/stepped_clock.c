/* Adds the seconds in the file CHAOS_CLOCK to the time of day of a process that preloads this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*plain)(clockid_t, struct timespec *);
static volatile int64_t *step;

__attribute__((constructor)) static void set_up(void) {
    int file = open(getenv("CHAOS_CLOCK"), O_RDONLY);
    plain = dlsym(RTLD_NEXT, "clock_gettime");
    step = mmap(NULL, sizeof *step, PROT_READ, MAP_SHARED, file, 0);
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = plain(clock, now);
    if (!failed && clock == CLOCK_REALTIME) now->tv_sec += *step;
    return failed;
}
