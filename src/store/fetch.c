/* On the CPU the lane reads straight into the slot. On CUDA it queues a pinned home's copy at once,
 * and copies any other home through the staging buffers.
 *
 * The CPU runs far ahead of the device. All ordering on the device comes from three waits:
 *
 *   1. the copy waits for `released`: the kernels that read the slot's last group;
 *   2. and, like any trip, for whatever used the memory before it became the slot's;
 *   3. the stream that takes the group waits for `filled`. */
#include "store/fetch.h"

/* --- On the lane ----------------------------------------------------------------------------- */

/* How far the copies of a group have come. */
typedef struct progress {
    const rc_fetch *fetch;
    recoup_home *home; /* that is being read */
    uint64_t checksum;
    size_t read_bytes, pinned_bytes;
    size_t member, member_bytes; /* the next of the pinned homes, and what is queued of it */
} progress;

/* Queues copies of the pinned homes, until `bytes` have been queued in all. */
static recoup_status copy_pinned(progress *done, size_t bytes) {
    const rc_fetch *fetch = done->fetch;
    const rc_lane *lane = fetch->trip.lane;
    while (done->pinned_bytes < bytes) {
        rc_member member = fetch->group->members[done->member];
        size_t at = done->member_bytes;
        size_t left_bytes = member.home->kind == RC_HOME_PINNED ? member.home->bytes - at : 0;
        size_t part_bytes = RC_MIN(left_bytes, bytes - done->pinned_bytes);
        if (part_bytes)
            RC_TRY(rc_cuda_copy(&lane->cuda, RC_IN, member.home->data + at,
                                fetch->memory + member.offset + at, part_bytes,
                                lane->staging.stream));
        done->pinned_bytes += part_bytes;
        done->member += part_bytes == left_bytes;
        done->member_bytes = part_bytes == left_bytes ? 0 : at + part_bytes;
    }
    return RECOUP_OK;
}

static recoup_status read_piece(progress *done, rc_piece piece, char *pages) {
    if (done->fetch->is_called_off) return rc_fail(RECOUP_HOST, "the transfer was called off");
    done->read_bytes += piece.bytes;
    return rc_home_read(done->home, piece, pages, &done->checksum);
}

/* Copies of pinned homes are queued in proportion to the bytes read from the other homes, so that
 * the link is busy while a piece is read. */
static recoup_status stage_piece(void *context, rc_piece piece, char *buffer) {
    progress *done = context;
    const recoup_group *group = done->fetch->group;
    double share = (double)done->read_bytes / (double)group->unpinned_bytes;
    size_t bytes = (size_t)(share * (double)(group->weight_bytes - group->unpinned_bytes));
    RC_TRY(copy_pinned(done, rc_round_down(bytes, rc_os_page_bytes())));
    return read_piece(done, piece, buffer);
}

static recoup_status carry_on_cuda(void *context) {
    rc_fetch *fetch = context;
    const recoup_group *group = fetch->group;
    rc_staging *staging = &fetch->trip.lane->staging;
    progress done = {.fetch = fetch};
    if (fetch->released)
        RC_TRY(RC_CUDA(staging->cuda, cuStreamWaitEvent, staging->stream, fetch->released, 0));
    for (size_t i = 0; i < group->count; i++) {
        done.home = group->members[i].home;
        if (done.home->kind == RC_HOME_PINNED) continue;
        RC_TRY(rc_staging_copy(staging,
                               &(rc_staged_copy){.direction = RC_IN,
                                                 .device = fetch->memory + group->members[i].offset,
                                                 .lead_bytes = done.home->lead_bytes,
                                                 .bytes = done.home->bytes,
                                                 .move = stage_piece,
                                                 .context = &done}));
    }
    RC_TRY(copy_pinned(&done, group->weight_bytes - group->unpinned_bytes));
    return rc_cuda_record(staging->cuda, &fetch->filled, RC_TO_SLEEP_ON, staging->stream);
}

static recoup_status carry_on_cpu(void *context) {
    const rc_fetch *fetch = context;
    for (size_t i = 0; i < fetch->group->count; i++) {
        rc_member member = fetch->group->members[i];
        progress done = {.fetch = fetch, .home = member.home};
        char *pages = fetch->memory + member.offset - member.home->lead_bytes;
        for (size_t j = 0; j < rc_home_piece_count(member.home); j++) {
            rc_piece piece = rc_home_piece(member.home, j);
            RC_TRY(read_piece(&done, piece, pages + piece.at));
        }
    }
    return RECOUP_OK;
}

/* --- On the caller's thread ------------------------------------------------------------------ */

recoup_status rc_fetch_start(rc_fetch *fetch, rc_lane *lane, const recoup_group *group,
                             char *memory, void *stream) {
    fetch->group = group;
    fetch->memory = memory;
    fetch->is_called_off = false;
    fetch->trip.carry = lane->is_cuda ? carry_on_cuda : carry_on_cpu;
    fetch->trip.context = fetch;
    fetch->trip.timed_bytes = group->unpinned_bytes;
    return rc_trip_start(&fetch->trip, lane, stream);
}

void rc_fetch_call_off(rc_fetch *fetch) {
    fetch->is_called_off = true;
    rc_trip_await(&fetch->trip);
}

recoup_status rc_fetch_hand_to(const rc_fetch *fetch, void *stream) {
    if (!fetch->filled) return RECOUP_OK;
    const rc_cuda *cuda = &fetch->trip.lane->cuda;
    return RC_IN_CONTEXT(cuda, RC_CUDA(cuda, cuStreamWaitEvent, stream, fetch->filled, 0));
}

recoup_status rc_fetch_release(rc_fetch *fetch, void *stream) {
    if (!fetch->filled) return RECOUP_OK;
    const rc_cuda *cuda = &fetch->trip.lane->cuda;
    return RC_IN_CONTEXT(cuda, rc_cuda_record(cuda, &fetch->released, RC_TO_ORDER, stream));
}

recoup_status rc_fetch_synchronize(const rc_fetch *fetch) {
    if (!fetch->filled) return RECOUP_OK;
    const rc_cuda *cuda = &fetch->trip.lane->cuda;
    return RC_IN_CONTEXT(cuda, RC_CUDA(cuda, cuEventSynchronize, fetch->filled));
}

void rc_fetch_free(rc_fetch *fetch) {
    if (!fetch) return;
    rc_fetch_call_off(fetch);
    if (fetch->filled) {
        rc_cuda_free_event_outside(&fetch->trip.lane->cuda, fetch->released);
        rc_cuda_free_event_outside(&fetch->trip.lane->cuda, fetch->filled);
    }
    rc_trip_clear(&fetch->trip);
    rc_free(fetch);
}
