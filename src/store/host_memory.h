/* The CPU's RAM: how much of it recoup may take, and how it is pinned. */
#ifndef RC_HOST_MEMORY_H
#define RC_HOST_MEMORY_H

#include "store/driver.h"

/* The shares that recoup takes at most. The rest is for data loaders and for saving checkpoints.
 * Homes get more than values, since a value that finds no room can be recomputed. */
#define RC_VALUES_SHARE 0.75
#define RC_HOMES_SHARE 0.875
#define RC_PINNING_SHARE 0.9 /* of what Windows lets a process pin */

/* The system's free RAM, unless the environment variable RECOUP_FREE_RAM_BYTES overrides it. */
size_t rc_free_ram_bytes(void);

/* How much more each of `ranks` processes may take, so that together with `held_bytes` they stay
 * within `share` of what is free or held. Negative if too much is held already. */
double rc_spare_ram_bytes(double share, size_t held_bytes, int ranks);

typedef enum rc_pinning {
    RC_PIN_BUFFERS,  /* staging buffers; may exceed Windows' share, as unpinned copies need them */
    RC_PIN_HOME,     /* kernels can use it at its CPU address */
    RC_PIN_IN_PLACE, /* the caller's pages at `*data`; on Windows, kernels cannot use them */
} rc_pinning;

/* Both need the context to be current. Pinning gives RECOUP_FULL if it is refused. Unpinning also
 * frees what pinning has allocated. */
recoup_status rc_pin(const rc_cuda *cuda, rc_pinning kind, size_t bytes, char **data);
void rc_unpin(const rc_cuda *cuda, rc_pinning kind, char *data);

#endif
