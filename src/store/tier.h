/* What the engine asks of every tier. One thread at a time calls a tier, though not always the same
 * thread.
 *
 * A transfer is started, then settled. Until then the caller keeps the span alive, does not write
 * to it, and does not read it if the transfer is incoming. Transfers of one direction are served in
 * the order in which they were started. */
#ifndef RC_TIER_H
#define RC_TIER_H

#include "recoup.h"

/* Device memory, and the CUDA stream whose work makes or uses it (unused on the CPU). */
typedef struct rc_span {
    void *data;
    size_t bytes;
    void *stream;
} rc_span;

/* One value's bytes in a tier. It holds a reference to its tier. */
typedef struct rc_parcel rc_parcel;

/* Direct I/O needs no copy when a value returns to the same offset within a page of this size. */
enum { RC_PAGE_BYTES = 4096 };

recoup_tier *rc_tier_retain(recoup_tier *tier);

/* Starts copying `span` out, after the work already queued on its stream.
 * Any failure, RECOUP_FULL included, leaves nothing started. */
recoup_status rc_tier_put(recoup_tier *tier, rc_span span, rc_parcel **parcel);

/* Starts copying a settled parcel into `span`, after the work already queued on its stream.
 * A parcel can be fetched any number of times. A failure leaves nothing started. */
recoup_status rc_parcel_get(rc_parcel *parcel, rc_span span);

/* Ends the parcel's latest transfer and returns its outcome. Afterwards, even on failure, work
 * queued on `stream` may use or free the span. Pinned memory makes the stream wait; the disk makes
 * the caller wait. After a failed put the parcel can only be freed. */
recoup_status rc_parcel_settle(rc_parcel *parcel, void *stream);

/* Waits for a small part of a second at most. Returns whether rc_parcel_settle would now return at
 * once. */
bool rc_parcel_await_briefly(rc_parcel *parcel);

/* Stops the transfers that a caller may have to wait for. Settling a stopped transfer gives
 * RECOUP_HOST. */
void rc_tier_call_off(recoup_tier *tier);

/* Waits until a host tier has finished all pending pinning and unmapping, so that a test or a
 * simulation can be repeated. Does nothing to another tier. */
void rc_host_tier_await_pinning(recoup_tier *tier);

/* Gives the room back. The latest transfer must have been settled. Accepts NULL. */
void rc_parcel_free(rc_parcel *parcel);

#endif
