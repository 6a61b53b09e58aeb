/* A *lane* is a thread that copies bytes between a device and files or homes, one transfer (a
 * *trip*) after another. The disk tier has a lane for each direction, and a window has a lane for
 * its weights. On CUDA it is the lane that waits for the device, asleep; the caller only records an
 * event. */
#ifndef RC_LANE_H
#define RC_LANE_H

#include "store/staging.h"
#include "store/worker.h"

enum { RC_LANE_PIECE_BYTES = 4 * 1024 * 1024 };

typedef struct rc_lane {
    bool is_cuda;
    rc_cuda cuda;
    rc_staging staging; /* on CUDA */
    rc_worker *worker;
    rc_gauge *gauge;
} rc_lane;

/* One transfer on a lane. The caller fills in the first three fields, and zeroes the rest. A trip
 * can be started again once it has been awaited. */
typedef struct rc_trip {
    /* Runs on the lane, with the context current. After a failure the lane drains its stream. */
    recoup_status (*carry)(void *context);
    void *context;
    size_t timed_bytes; /* for the gauge: what `carry` reads or writes, and does not merely queue */

    rc_lane *lane;
    rc_event ready; /* follows the work that was queued before the trip */
    rc_job job;
    bool is_running; /* started, and not yet awaited */

    /* Written by the lane, and read once the job is done. */
    recoup_status status;
    double seconds, cpu_seconds;
    char *message; /* of a failure, if there was memory for it */
} rc_trip;

/* `lane` is all zero, and stays in place. The lane keeps its measured speed in `*gauge`, which
 * starts as a cautious guess. */
recoup_status rc_lane_open(rc_lane *lane, const char *name, int device, rc_gauge *gauge);

/* Accepts a lane that is all zero or failed to open. */
void rc_lane_close(rc_lane *lane);

/* The trip follows the work queued on `stream` so far. A failure leaves nothing started. */
recoup_status rc_trip_start(rc_trip *trip, rc_lane *lane, void *stream);

/* Waits for a small part of a second at most. Returns whether rc_trip_await would now return at
 * once. */
bool rc_trip_await_briefly(rc_trip *trip);

/* Both wait until `carry` has returned. rc_trip_finish also returns the trip's status, and notes
 * any error. */
void rc_trip_await(rc_trip *trip);
recoup_status rc_trip_finish(rc_trip *trip);

/* Frees what a trip holds. The trip must not be running. */
void rc_trip_clear(rc_trip *trip);

#endif
