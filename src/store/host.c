/* The host tier: an arena, and one copy stream for each direction. Memory that is not pinned is
 * copied through staging buffers.
 *
 * The CPU runs far ahead of the device, so a settled transfer may not even have begun. All ordering
 * comes from four waits of one stream for another:
 *
 *   1. a copy waits for the work that was queued on its span's stream;
 *   2. the stream that settles a transfer waits for the copy;
 *   3. a get waits for its parcel's put;
 *   4. a put waits for the gets of freed parcels, whose memory it may reuse.
 *
 * With one compute stream the last two follow from the first two, and so delay nothing. A wait uses
 * its event as recorded when the wait was queued, so events can be reused at once. */
#include "base/error.h"
#include "store/arena.h"
#include "store/host_memory.h"

/* Copies between addresses that are this aligned run at full speed. */
enum { GRANULE_BYTES = 256 };

/* Memory is given back once it has gone unused for this many steps. Input shapes alternate, and a
 * step that has to take memory anew is slower. */
enum { REMEMBERED_STEPS = 32 };

/* A slab is staged in this many pieces, of 8 MiB at the most. */
enum { PIECES_IN_A_SLAB = 8 };

/* Timing a copy doubles the driver's calls for it, which shows where a step makes thousands of
 * small copies. So once the link's speed is known, only a sample of the small copies is timed. */
enum { SMALL_COPY_BYTES = 16 << 20, SMALL_COPIES_PER_LAP = 13 };

typedef struct host_parcel {
    rc_parcel parcel;
    rc_extents extents;
    rc_event copied;     /* follows its latest copy */
    uint64_t get_number; /* of its latest get among the tier's; 0 before the first */
} host_parcel;

typedef struct host_tier {
    recoup_tier tier;
    rc_cuda cuda;
    rc_arena arena;
    rc_staging stagings[RC_DIRECTIONS];
    rc_stopwatch watches[RC_DIRECTIONS];
    uint64_t small_copies[RC_DIRECTIONS];

    size_t needed_bytes[REMEMBERED_STEPS]; /* a ring: how far into the arena each step reached */
    uint64_t step_count;
    int ranks;

    rc_event span_ready;
    RC_LIST(rc_event) spare_events; /* has room for all `event_count` that parcels ever took */
    size_t event_count;

    uint64_t get_count;
    rc_event fence; /* follows the latest get of any freed parcel */
    uint64_t fence_get_number;
    bool fence_is_new; /* no put has waited for it yet */
} host_tier;

/* Leaves `*event` NULL if there is no spare event, so that rc_cuda_record creates it. */
static recoup_status take_event(host_tier *host, rc_event *event) {
    if (host->spare_events.count) {
        *event = host->spare_events.at[--host->spare_events.count];
        return RECOUP_OK;
    }
    if (!RC_RESERVE(host->spare_events, host->event_count + 1)) return rc_no_memory();
    host->event_count++;
    return RECOUP_OK;
}

/* The stretch that follows the first `done_bytes` of the parcel. */
static rc_stretch next_stretch(const host_tier *host, const host_parcel *parcel,
                               size_t done_bytes) {
    const rc_extent *extent = parcel->extents.at;
    size_t skip_bytes = done_bytes;
    for (; skip_bytes >= extent->bytes; extent++) skip_bytes -= extent->bytes;
    size_t bytes = RC_MIN(extent->bytes - skip_bytes, parcel->parcel.span.bytes - done_bytes);
    return rc_arena_stretch(&host->arena, (rc_extent){extent->offset + skip_bytes, bytes});
}

static bool is_pinned(const host_tier *host, const host_parcel *parcel) {
    for (size_t done_bytes = 0; done_bytes < parcel->parcel.span.bytes;) {
        rc_stretch stretch = next_stretch(host, parcel, done_bytes);
        if (!stretch.is_pinned) return false;
        done_bytes += stretch.bytes;
    }
    return true;
}

static recoup_status queue_stretches(host_tier *host, const host_parcel *parcel,
                                     rc_stopwatch *piece_watch) {
    rc_direction direction = parcel->parcel.direction;
    rc_staging *staging = &host->stagings[direction];
    for (size_t done_bytes = 0; done_bytes < parcel->parcel.span.bytes;) {
        rc_stretch stretch = next_stretch(host, parcel, done_bytes);
        rc_staged_copy copy = {.direction = direction,
                               .device = (char *)parcel->parcel.span.data + done_bytes,
                               .bytes = stretch.bytes,
                               .host = stretch.data,
                               .watch = piece_watch};
        RC_TRY(stretch.is_pinned ? rc_cuda_copy(&host->cuda, direction, copy.host, copy.device,
                                                copy.bytes, staging->stream)
                                 : rc_staging_copy(staging, &copy));
        done_bytes += stretch.bytes;
    }
    return RECOUP_OK;
}

static bool is_worth_timing(host_tier *host, const rc_parcel *parcel) {
    if (parcel->span.bytes > SMALL_COPY_BYTES) return true;
    uint64_t count = host->small_copies[parcel->direction]++;
    return count < RC_LAPS || count % SMALL_COPIES_PER_LAP == 0;
}

static recoup_status queue_copy(host_tier *host, host_parcel *parcel) {
    const rc_cuda *cuda = &host->cuda;
    rc_direction direction = parcel->parcel.direction;
    rc_stream stream = host->stagings[direction].stream;
    rc_stopwatch *watch = &host->watches[direction];
    RC_TRY(rc_cuda_follow(cuda, stream, parcel->parcel.span.stream, &host->span_ready));

    /* Plans are for later steps, when this memory will be pinned. So a staged copy is timed as a
     * whole only if the driver has refused to pin. */
    bool is_typical = atomic_load(&host->arena.is_refused) || is_pinned(host, parcel);
    bool is_timed = is_typical && is_worth_timing(host, &parcel->parcel);
    if (is_timed || !is_typical) rc_stopwatch_read(watch, cuda, &host->tier.gauges[direction]);
    if (is_timed) rc_stopwatch_start(watch, cuda, stream);
    recoup_status status = queue_stretches(host, parcel, is_typical ? NULL : watch);
    if (status == RECOUP_OK) {
        if (is_timed) rc_stopwatch_stop(watch, cuda, stream, parcel->parcel.span.bytes);
        status = rc_cuda_record(cuda, &parcel->copied, RC_TO_ORDER, stream);
    }
    /* Part of the copy may be queued, and the caller is about to let go of the span. */
    if (status != RECOUP_OK) rc_cuda_drain(cuda, stream);
    return status;
}

static recoup_status take_room(host_tier *host, host_parcel *parcel) {
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        RC_TRY(rc_staging_pin(&host->stagings[direction]));
    RC_TRY(rc_arena_take(&host->arena, parcel->parcel.room_bytes, &parcel->extents));
    size_t *needed_bytes = &host->needed_bytes[host->step_count % REMEMBERED_STEPS];
    *needed_bytes = RC_MAX(*needed_bytes, rc_arena_end(&host->arena));
    return RECOUP_OK;
}

static recoup_status queue_put(host_tier *host, host_parcel *parcel) {
    RC_TRY(take_event(host, &parcel->copied));
    recoup_status status = take_room(host, parcel);
    if (status == RECOUP_FULL)
        host->tier.capacity_bytes = host->tier.aside_bytes + rc_arena_mapped_bytes(&host->arena);
    RC_TRY(status);
    if (host->fence_is_new)
        RC_TRY(
            RC_CUDA(&host->cuda, cuStreamWaitEvent, host->stagings[RC_OUT].stream, host->fence, 0));
    host->fence_is_new = false;
    return queue_copy(host, parcel);
}

static recoup_status queue_get(host_tier *host, host_parcel *parcel) {
    /* Later gets follow the first on the same stream. */
    if (!parcel->get_number)
        RC_TRY(RC_CUDA(&host->cuda, cuStreamWaitEvent, host->stagings[RC_IN].stream, parcel->copied,
                       0));
    RC_TRY(queue_copy(host, parcel));
    parcel->get_number = ++host->get_count;
    return RECOUP_OK;
}

static recoup_status host_start(recoup_tier *tier, rc_parcel *base) {
    host_tier *host = (host_tier *)tier;
    host_parcel *parcel = (host_parcel *)base;
    return RC_IN_CONTEXT(&host->cuda, base->direction == RC_OUT ? queue_put(host, parcel)
                                                                : queue_get(host, parcel));
}

static recoup_status host_settle(recoup_tier *tier, rc_parcel *base, void *stream) {
    host_tier *host = (host_tier *)tier;
    rc_event copied = ((host_parcel *)base)->copied;
    recoup_status status =
        RC_IN_CONTEXT(&host->cuda, RC_CUDA(&host->cuda, cuStreamWaitEvent, stream, copied, 0));
    /* The stream could not be made to wait, so this thread waits instead. */
    if (status != RECOUP_OK) rc_cuda_drain(&host->cuda, host->stagings[base->direction].stream);
    return status;
}

static void host_discard(recoup_tier *tier, rc_parcel *base) {
    host_tier *host = (host_tier *)tier;
    host_parcel *parcel = (host_parcel *)base;
    rc_arena_give(&host->arena, &parcel->extents);
    rc_event spare = parcel->copied;
    if (parcel->get_number > host->fence_get_number) {
        spare = host->fence;
        host->fence = parcel->copied;
        host->fence_get_number = parcel->get_number;
        host->fence_is_new = true;
    }
    if (spare) host->spare_events.at[host->spare_events.count++] = spare;
}

static void host_refresh(recoup_tier *tier) {
    host_tier *host = (host_tier *)tier;
    tier->pinned_bytes = atomic_load(&host->arena.pinned_bytes);
    tier->staged = atomic_load(&host->arena.is_refused);
    if (!rc_cuda_try_enter(&host->cuda)) return;
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        rc_stopwatch_read(&host->watches[direction], &host->cuda, &tier->gauges[direction]);
    rc_cuda_leave(&host->cuda);
}

/* The other ranks are taken to hold as much as this rank. */
static size_t fair_share_bytes(size_t own_bytes, int ranks) {
    return (size_t)((double)own_bytes +
                    rc_spare_ram_bytes(RC_VALUES_SHARE, own_bytes * (size_t)ranks, ranks));
}

/* Data loaders and optimizers take their RAM after the tier is made. So the capacity shrinks with
 * the free RAM, but never below what is in use, and a small change is ignored, since plans depend
 * on the capacity. */
static void follow_free_ram(host_tier *host) {
    recoup_tier *tier = &host->tier;
    size_t own_bytes = tier->aside_bytes + rc_arena_mapped_bytes(&host->arena);
    size_t fair_bytes = fair_share_bytes(own_bytes, host->ranks);
    size_t capacity_bytes = RC_MAX(fair_bytes, own_bytes);
    if (capacity_bytes >= tier->capacity_bytes / 8 * 7) return;
    tier->capacity_bytes = capacity_bytes;
    tier->scarce_bytes = RC_MAX(tier->capacity_bytes - (fair_bytes / 3 * 2), 1);
}

static void host_end_step(recoup_tier *tier) {
    host_tier *host = (host_tier *)tier;
    size_t needed_bytes = 0;
    for (size_t i = 0; i < REMEMBERED_STEPS; i++)
        needed_bytes = RC_MAX(needed_bytes, host->needed_bytes[i]);
    host->needed_bytes[++host->step_count % REMEMBERED_STEPS] = rc_arena_end(&host->arena);
    rc_arena_shrink(&host->arena, needed_bytes);
    rc_arena_pin(&host->arena);
    if (tier->scarce_bytes) follow_free_ram(host);
}

static bool host_shrink(recoup_tier *tier, size_t bytes) {
    rc_arena *arena = &((host_tier *)tier)->arena;
    if (rc_arena_end(arena) > bytes) return false;
    rc_arena_shrink(arena, bytes);
    return true;
}

static void host_destroy(recoup_tier *tier) {
    host_tier *host = (host_tier *)tier;
    rc_cuda *cuda = &host->cuda;
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        rc_staging_drain(&host->stagings[direction]);
    rc_arena_clear(&host->arena);
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        rc_staging_close(&host->stagings[direction]);
    if (rc_cuda_try_enter(cuda)) {
        for (int direction = 0; direction < RC_DIRECTIONS; direction++)
            rc_stopwatch_clear(&host->watches[direction], cuda);
        for (size_t i = 0; i < host->spare_events.count; i++)
            rc_cuda_free_event(cuda, host->spare_events.at[i]);
        rc_cuda_free_event(cuda, host->fence);
        rc_cuda_free_event(cuda, host->span_ready);
        rc_cuda_leave(cuda);
    }
    rc_cuda_close(cuda);
    rc_free((void *)host->spare_events.at);
    rc_free(host);
}

static const rc_backend host_backend = {
    .name = "host",
    .parcel_bytes = sizeof(host_parcel),
    .put = host_start,
    .get = host_start,
    .settle = host_settle,
    .discard = host_discard,
    .refresh = host_refresh,
    .end_step = host_end_step,
    .shrink = host_shrink,
    .destroy = host_destroy,
};

void rc_host_tier_await_pinning(recoup_tier *tier) {
    if (tier->backend == &host_backend && tier->process == rc_os_process())
        rc_worker_drain(((host_tier *)tier)->arena.pinner);
}

static recoup_status build(host_tier *host, int device, size_t capacity_bytes, int ranks) {
    recoup_tier *tier = &host->tier;
    rc_tier_init(tier, &host_backend, GRANULE_BYTES);
    host->ranks = ranks;
    if (capacity_bytes == RECOUP_AUTO_CAPACITY) {
        capacity_bytes = fair_share_bytes(0, ranks);
        tier->scarce_bytes = capacity_bytes / 3; /* what lies beyond half of the free RAM */
    }
    tier->capacity_bytes = rc_round_down(capacity_bytes, GRANULE_BYTES);
    /* PCIe 3.0 with 16 lanes. */
    tier->gauges[RC_OUT] = tier->gauges[RC_IN] = rc_gauge_guess(10e9, 20e-6, 0);

    RC_TRY(rc_cuda_open(&host->cuda, device));
    RC_TRY(rc_arena_init(&host->arena, &host->cuda, host->stagings, tier->capacity_bytes));
    for (int direction = 0; direction < RC_DIRECTIONS; direction++)
        RC_TRY(rc_staging_open(&host->stagings[direction], &host->cuda,
                               host->arena.slab_bytes / PIECES_IN_A_SLAB));
    return RECOUP_OK;
}

recoup_status recoup_host_tier_new(int device, size_t capacity_bytes, int ranks,
                                   recoup_tier **tier) {
    if (!tier) return rc_fail(RECOUP_INVALID, "the host tier needs somewhere to be returned");
    *tier = NULL;
    if (ranks < 1) return rc_fail(RECOUP_INVALID, "ranks must be at least 1, not %d", ranks);

    host_tier *host = NULL;
    if (!RC_NEW(host, 1)) return rc_no_memory();
    recoup_status status = build(host, device, capacity_bytes, ranks);
    if (status != RECOUP_OK) {
        host_destroy(&host->tier);
        return status;
    }
    *tier = &host->tier;
    return RECOUP_OK;
}
