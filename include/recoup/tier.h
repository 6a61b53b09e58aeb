/* Tiers. recoup.h includes this, and states the rules on threads and ownership. */
#ifndef RECOUP_TIER_H
#define RECOUP_TIER_H

#include "plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A tier holds values that have left the device until backward wants them again.
 *
 * A transfer that finds no room fails with RECOUP_FULL. If it is the system that refuses (a full
 * disk, a quota, memory that cannot be mapped, staging buffers that cannot be pinned), the capacity
 * drops for good to what fitted. In a forked child, transfers fail with RECOUP_INVALID, and freeing
 * does nothing. */
typedef struct recoup_tier recoup_tier;

#define RECOUP_CPU (-1)               /* as a device: ordinary memory; others are CUDA ordinals */
#define RECOUP_AUTO_CAPACITY SIZE_MAX /* as a capacity: a fair share of what is free */

/* One file without a name in `folder`, for values of `device`. `ranks` processes share the folder's
 * free space. Returns RECOUP_IO if the folder is missing, is not a directory or is read-only, and
 * RECOUP_FULL if the driver refuses to pin the staging buffers.
 *
 * A value takes whole pages of 4 KiB, and has a checksum (CRC-32C) that every read verifies. A
 * transfer that fails, or whose bytes come back changed, gives RECOUP_IO, and the tier stays
 * usable. Signals go to the application's threads, and never to the tier's. */
RECOUP_API recoup_status recoup_disk_tier_new(const char *folder, int device, size_t capacity_bytes,
                                              int ranks, recoup_tier **tier);

/* A tier in CPU RAM, pinned as far as the driver allows, for values of CUDA device `device`.
 * `ranks` processes share the node. Returns RECOUP_DEVICE if there is no driver, or no such device.
 *
 * Each call makes the device's primary context current, and restores the caller's. Copies are
 * ordered by events alone. The caller blocks in only three cases: when the staging buffers are
 * first pinned, when the tier is freed, and after a driver error. In the last case the transfer
 * waits for any copy already queued, and then fails with RECOUP_DEVICE. */
RECOUP_API recoup_status recoup_host_tier_new(int device, size_t capacity_bytes, int ranks,
                                              recoup_tier **tier);

/* Gives up the caller's reference. The tier lives on while a client or a value uses it. */
RECOUP_API void recoup_tier_free(recoup_tier *tier);

typedef struct recoup_tier_info {
    recoup_link link; /* follows the latest transfers; a cautious guess before the first */
    size_t used_bytes, aside_bytes, pinned_bytes;
    uint64_t written_bytes; /* since the tier was made */
    bool buffered;          /* the file system refused direct I/O */
    bool staged;            /* the driver refused to pin, so some values use staging buffers */
} recoup_tier_info;

RECOUP_API recoup_tier_info recoup_tier_describe(recoup_tier *tier);

/* Call it after each step. A host tier gives back the memory that recent steps have not used. */
RECOUP_API void recoup_tier_end_step(recoup_tier *tier);

/* Sets the total `bytes` of the capacity that go to other uses, such as weights. Returns false,
 * with nothing changed, if the values in the tier leave no such room. */
RECOUP_API bool recoup_tier_set_aside(recoup_tier *tier, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
