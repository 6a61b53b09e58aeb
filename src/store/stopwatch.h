/* Times the copies on one stream without waiting for them. A copy is left out if all RC_LAPS laps
 * are unread, or if the driver fails. Every function needs the CUDA context to be current. */
#ifndef RC_STOPWATCH_H
#define RC_STOPWATCH_H

#include "store/driver.h"

enum { RC_LAPS = 64 };

typedef struct rc_lap {
    rc_event start, end;
    size_t bytes;
} rc_lap;

/* A zeroed struct is ready to use. */
typedef struct rc_stopwatch {
    rc_lap laps[RC_LAPS]; /* a ring */
    size_t read_count, stopped_count;
    bool running;
} rc_stopwatch;

void rc_stopwatch_start(rc_stopwatch *watch, const rc_cuda *cuda, rc_stream stream);
void rc_stopwatch_stop(rc_stopwatch *watch, const rc_cuda *cuda, rc_stream stream, size_t bytes);

/* Tells `gauge` of the copies that have finished since the last reading. */
void rc_stopwatch_read(rc_stopwatch *watch, const rc_cuda *cuda, rc_gauge *gauge);

void rc_stopwatch_clear(rc_stopwatch *watch, const rc_cuda *cuda);

#endif
