/* The host tier's memory, in slabs. A slab begins as ordinary memory, so taking room never waits. A
 * background thread pins the slab after its first use, when its pages exist and pinning holds the
 * driver's lock only briefly. The same thread unpins and unmaps, once the copies queued until then
 * have run. */
#ifndef RC_ARENA_H
#define RC_ARENA_H

#include "store/space.h"
#include "store/staging.h"
#include "store/worker.h"

typedef struct rc_slab rc_slab;

typedef struct rc_arena {
    const rc_cuda *cuda;
    const rc_staging *stagings; /* for each direction; every copy of a slab ends on its stream */
    size_t limit_bytes, slab_bytes;
    rc_space space;
    RC_LIST(rc_slab *) slabs; /* slab i begins at offset i * slab_bytes */
    size_t offered_count;     /* the first slabs, which the thread has been asked to pin */
    size_t pinnable_count;    /* lowered once the driver has refused */
    rc_slab *leaving;         /* slabs that the thread will unmap, or has unmapped */
    rc_worker *pinner;
    atomic_size_t pinned_bytes;
    atomic_bool is_refused;
} rc_arena;

/* Bytes that lie in one slab. */
typedef struct rc_stretch {
    char *data;
    size_t bytes;
    bool is_pinned;
} rc_stretch;

/* `arena` is all zero. `cuda` and `stagings` outlive it. */
recoup_status rc_arena_init(rc_arena *arena, const rc_cuda *cuda, const rc_staging *stagings,
                            size_t limit_bytes);

/* Waits for the thread and the copies. Accepts an arena that is all zero or failed to start. */
void rc_arena_clear(rc_arena *arena);

/* Returns RECOUP_FULL if the system has no more memory to map. */
recoup_status rc_arena_take(rc_arena *arena, size_t bytes, rc_extents *extents);
void rc_arena_give(rc_arena *arena, rc_extents *extents);

/* As much of `extent` as lies in its first slab. */
rc_stretch rc_arena_stretch(const rc_arena *arena, rc_extent extent);

/* Starts pinning the slabs that have been used. If the driver has refused a slab, half of the
 * pinned slabs are unpinned instead, since a data loader that cannot pin raises an error. */
void rc_arena_pin(rc_arena *arena);

/* The offset at which the last taken extent ends. */
size_t rc_arena_end(const rc_arena *arena);
size_t rc_arena_mapped_bytes(const rc_arena *arena);

/* Gives the system back the slabs beyond `bytes`, which is at least rc_arena_end(). */
void rc_arena_shrink(rc_arena *arena, size_t bytes);

#endif
