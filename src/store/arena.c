#include "store/arena.h"

#include "base/error.h"
#include "store/host_memory.h"

#include <assert.h>

/* A slab is whole huge pages, and small relative to the arena, so that little is pinned in vain. */
enum { LEAST_SLAB_BYTES = 2 * 1024 * 1024, MOST_SLAB_BYTES = 64 * 1024 * 1024, LEAST_SLABS = 64 };

struct rc_slab {
    rc_arena *arena;
    char *data;
    size_t bytes;
    atomic_bool is_pinned;
    rc_job pin, unpin, unmap;
    rc_slab *next_leaving;
};

/* --- On the pinning thread ------------------------------------------------------------------- */

static void pin(void *argument) {
    rc_slab *slab = argument;
    rc_arena *arena = slab->arena;
    if (atomic_load(&arena->is_refused) || rc_cuda_enter_aside(arena->cuda) != RECOUP_OK) return;
    if (rc_pin(arena->cuda, RC_PIN_IN_PLACE, slab->bytes, &slab->data) == RECOUP_OK) {
        atomic_fetch_add(&arena->pinned_bytes, slab->bytes);
        atomic_store(&slab->is_pinned, true);
    } else {
        atomic_store(&arena->is_refused, true);
    }
    rc_cuda_leave(arena->cuda);
}

static void unpin(void *argument) {
    rc_slab *slab = argument;
    rc_arena *arena = slab->arena;
    bool entered = rc_cuda_enter_aside(arena->cuda) == RECOUP_OK;
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        rc_cuda_drain(arena->cuda, arena->stagings[direction].stream);
    if (!entered && !rc_cuda_try_enter(arena->cuda)) return;
    if (atomic_exchange(&slab->is_pinned, false)) {
        rc_unpin(arena->cuda, RC_PIN_IN_PLACE, slab->data);
        atomic_fetch_sub(&arena->pinned_bytes, slab->bytes);
    }
    rc_cuda_leave(arena->cuda);
}

static void unmap(void *argument) {
    rc_slab *slab = argument;
    unpin(slab);
    rc_os_free(slab->data, slab->bytes);
}

/* --- On the caller's thread ------------------------------------------------------------------ */

recoup_status rc_arena_init(rc_arena *arena, const rc_cuda *cuda, const rc_staging *stagings,
                            size_t limit_bytes) {
    size_t slab_bytes = rc_round_down(limit_bytes / LEAST_SLABS, LEAST_SLAB_BYTES);
    arena->cuda = cuda;
    arena->stagings = stagings;
    arena->limit_bytes = limit_bytes;
    arena->slab_bytes = RC_MIN(RC_MAX(slab_bytes, LEAST_SLAB_BYTES), MOST_SLAB_BYTES);
    arena->pinnable_count = SIZE_MAX;
    RC_TRY(rc_space_add(&arena->space, (rc_extent){.bytes = limit_bytes}));
    return rc_worker_new("recoup-pin", &arena->pinner);
}

size_t rc_arena_mapped_bytes(const rc_arena *arena) {
    return RC_MIN(arena->slabs.count * arena->slab_bytes, arena->limit_bytes);
}

size_t rc_arena_end(const rc_arena *arena) {
    return rc_space_end(&arena->space, arena->limit_bytes);
}

static recoup_status add_slab(rc_arena *arena) {
    size_t mapped_bytes = rc_arena_mapped_bytes(arena);
    size_t bytes = RC_MIN(arena->slab_bytes, arena->limit_bytes - mapped_bytes);
    assert(bytes > 0);
    rc_slab *slab = NULL;
    if (!RC_RESERVE(arena->slabs, arena->slabs.count + 1) || !RC_NEW(slab, 1))
        return rc_no_memory();
    void *data = rc_os_allocate(bytes);
    if (!data) {
        rc_free(slab);
        return rc_fail(RECOUP_FULL, "the host has no memory beyond %zu bytes", mapped_bytes);
    }
    rc_os_will_pin(data, bytes);
    *slab = (rc_slab){.arena = arena,
                      .data = data,
                      .bytes = bytes,
                      .pin = {.run = pin, .argument = slab},
                      .unpin = {.run = unpin, .argument = slab},
                      .unmap = {.run = unmap, .argument = slab}};
    arena->slabs.at[arena->slabs.count++] = slab;
    return RECOUP_OK;
}

recoup_status rc_arena_take(rc_arena *arena, size_t bytes, rc_extents *extents) {
    recoup_status status = rc_space_take(&arena->space, bytes, extents);
    while (status == RECOUP_OK && rc_arena_mapped_bytes(arena) < rc_arena_end(arena))
        status = add_slab(arena);
    if (status != RECOUP_OK) rc_space_give(&arena->space, extents);
    return status;
}

void rc_arena_give(rc_arena *arena, rc_extents *extents) {
    rc_space_give(&arena->space, extents);
    rc_arena_pin(arena);
}

rc_stretch rc_arena_stretch(const rc_arena *arena, rc_extent extent) {
    size_t index = extent.offset / arena->slab_bytes;
    size_t start = extent.offset % arena->slab_bytes;
    rc_slab *slab = arena->slabs.at[index];
    return (rc_stretch){slab->data + start, RC_MIN(extent.bytes, slab->bytes - start),
                        index < arena->offered_count && atomic_load(&slab->is_pinned)};
}

void rc_arena_pin(rc_arena *arena) {
    if (!atomic_load(&arena->is_refused)) {
        for (; arena->offered_count < arena->slabs.count; arena->offered_count++)
            rc_worker_submit(arena->pinner, &arena->slabs.at[arena->offered_count]->pin);
        return;
    }
    if (arena->pinnable_count == SIZE_MAX)
        arena->pinnable_count = atomic_load(&arena->pinned_bytes) / arena->slab_bytes / 2;
    while (arena->offered_count > arena->pinnable_count) {
        rc_slab *slab = arena->slabs.at[--arena->offered_count];
        if (atomic_load(&slab->is_pinned)) rc_worker_submit(arena->pinner, &slab->unpin);
    }
}

static void forget_unmapped(rc_arena *arena) {
    for (rc_slab **link = &arena->leaving; *link;) {
        rc_slab *slab = *link;
        if (rc_worker_is_done(arena->pinner, &slab->unmap)) {
            *link = slab->next_leaving;
            rc_free(slab);
        } else {
            link = &slab->next_leaving;
        }
    }
}

void rc_arena_shrink(rc_arena *arena, size_t bytes) {
    forget_unmapped(arena);
    while (arena->slabs.count && (arena->slabs.count - 1) * arena->slab_bytes >= bytes) {
        rc_slab *slab = arena->slabs.at[--arena->slabs.count];
        slab->next_leaving = arena->leaving;
        arena->leaving = slab;
        rc_worker_submit(arena->pinner, &slab->unmap);
    }
    arena->offered_count = RC_MIN(arena->offered_count, arena->slabs.count);
}

void rc_arena_clear(rc_arena *arena) {
    if (arena->pinner) {
        atomic_store(&arena->is_refused, true); /* so that nothing more is pinned first */
        rc_arena_shrink(arena, 0);
        rc_worker_drain(arena->pinner);
        forget_unmapped(arena);
        rc_worker_free(arena->pinner);
    }
    rc_free((void *)arena->slabs.at);
    rc_space_clear(&arena->space);
}
