/* A window's slots and groups. graph/prefetch.c decides which group goes into which slot, and when.
 * The window learns the order of the groups for the prefetcher, and makes the copies. */
#include "recoup/plan.h"
#include "store/fetch.h"

/* As PyTorch's allocator aligns a tensor, so that cuBLAS chooses the same kernels. */
enum { DEVICE_ALIGNMENT_BYTES = 512 };

struct recoup_window {
    /* First, so that `fill` can cast it to the window. Each slot's `copy` is an rc_fetch. */
    rc_prefetcher prefetcher;
    recoup_window_host host;
    rc_lane lane;
    rc_gauge gauge;
    int process;
    RC_LIST(recoup_group *) groups;
    void *stream;         /* of the present call */
    recoup_group *latest; /* taken in this pass */
    size_t latest_turns;  /* how many turns in a row `latest` has had */
    recoup_direction direction;
    uint64_t fetched_bytes;
    double stall_seconds;
};

/* A forked child has no worker, and the fork may have left the window's state half-updated. */
static bool is_inherited(const recoup_window *window) { return window->process != rc_os_process(); }

static recoup_status check_process(const recoup_window *window) {
    if (!is_inherited(window)) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "weights cannot be streamed in a forked process");
}

/* --- Slots ----------------------------------------------------------------------------------- */

static void empty(rc_weight_slot *slot) {
    if (slot->copy) rc_fetch_call_off(slot->copy);
    slot->weights = NULL;
}

static recoup_status fill(rc_prefetcher *prefetcher, size_t index, rc_turn *turn) {
    recoup_window *window = (recoup_window *)prefetcher;
    recoup_group *group = (recoup_group *)turn;
    rc_weight_slot *slot = &prefetcher->slots.at[index];
    if (!slot->copy && !(slot->copy = rc_calloc(1, sizeof(rc_fetch)))) return rc_no_memory();
    recoup_group_forget(group);
    empty(slot);
    /* `claim` may free the slot's memory, so the stream must first wait for any copy into it. */
    RC_TRY(rc_fetch_hand_to(slot->copy, window->stream));
    char *memory = window->host.claim(window->host.context, index, group->room_bytes);
    if (!memory) return rc_fail(RECOUP_HOST, "there is no memory for a slot of weights");
    RC_TRY(rc_fetch_start(slot->copy, &window->lane, group, memory, window->stream));
    window->fetched_bytes += group->weight_bytes;
    group->fetched_bytes += group->weight_bytes;
    return RECOUP_OK;
}

/* --- Passes ---------------------------------------------------------------------------------- */

static recoup_status begin_call(recoup_window *window, const recoup_group *group,
                                recoup_direction direction, void *stream) {
    RC_TRY(check_process(window));
    if (group->window != window || (unsigned)direction > RECOUP_BACKWARD)
        return rc_fail(RECOUP_INVALID, "a group of another window, or an unknown direction");
    window->stream = stream;
    return RECOUP_OK;
}

recoup_status recoup_window_expect(recoup_window *window, recoup_group *group,
                                   recoup_direction direction, void *stream) {
    RC_TRY(begin_call(window, group, direction, stream));
    return rc_prefetch(&window->prefetcher, &group->turn, direction);
}

static recoup_status await_fetch(recoup_window *window, rc_weight_slot *slot) {
    const recoup_window_host *host = &window->host;
    rc_fetch *fetch = slot->copy;
    double start_seconds = rc_now_seconds();
    while (!rc_trip_await_briefly(&fetch->trip))
        if (host->is_interrupted && host->is_interrupted(host->context))
            return rc_fail(RECOUP_HOST, "the wait for weights was interrupted");
    window->stall_seconds += rc_now_seconds() - start_seconds;
    recoup_status status = rc_trip_finish(&fetch->trip);
    if (status == RECOUP_OK) return rc_fetch_hand_to(fetch, window->stream);
    slot->weights = NULL;
    return status;
}

static void learn(recoup_window *window, recoup_group *group, recoup_direction direction,
                  bool is_nested) {
    recoup_group *latest = window->direction == direction ? window->latest : NULL;
    if (latest && latest != group) {
        latest->turn.next[direction] = &group->turn;
        latest->turns_in_a_row[direction] = window->latest_turns;
    }
    window->latest_turns = latest == group ? window->latest_turns + !is_nested : 1;
    window->latest = group;
    window->direction = direction;
}

recoup_status recoup_window_take(recoup_window *window, recoup_group *group,
                                 recoup_direction direction, void *stream, size_t *slot_index) {
    RC_TRY(begin_call(window, group, direction, stream));
    size_t index = 0;
    RC_TRY(rc_prefetch_for_turn(&window->prefetcher, &group->turn, direction, &index));
    rc_weight_slot *slot = &window->prefetcher.slots.at[index];
    RC_TRY(await_fetch(window, slot));
    /* A hook may have written to a home since it was fetched ahead. */
    bool refreshes = !window->lane.is_cuda && direction == RECOUP_FORWARD && !slot->takers;
    for (size_t i = 0; refreshes && i < group->count; i++)
        rc_home_refresh(group->members[i].home,
                        ((rc_fetch *)slot->copy)->memory + group->members[i].offset);
    learn(window, group, direction, slot->takers > 0);
    slot->takers++;
    *slot_index = index;
    return RECOUP_OK;
}

recoup_status recoup_window_give_back(recoup_window *window, size_t slot_index, void *stream) {
    RC_TRY(check_process(window));
    rc_prefetcher *prefetcher = &window->prefetcher;
    if (slot_index >= prefetcher->slots.count || !prefetcher->slots.at[slot_index].takers)
        return rc_fail(RECOUP_INVALID, "slot %zu has not been taken", slot_index);
    prefetcher->slots.at[slot_index].takers--;
    RC_TRY(rc_fetch_release(prefetcher->slots.at[slot_index].copy, stream));
    recoup_group *latest = window->latest;
    if (!latest) return RECOUP_OK;
    recoup_direction direction = window->direction;
    /* A block that was called several times in a row last time keeps its slot for those calls. */
    bool comes_again = window->latest_turns < latest->turns_in_a_row[direction];
    window->stream = stream;
    return rc_prefetch(prefetcher, comes_again ? &latest->turn : latest->turn.next[direction],
                       direction);
}

recoup_status recoup_window_end_pass(recoup_window *window) {
    RC_TRY(check_process(window));
    window->latest = NULL;
    recoup_status status = RECOUP_OK;
    for (size_t i = 0; i < window->prefetcher.slots.count; i++) {
        rc_weight_slot *slot = &window->prefetcher.slots.at[i];
        const rc_fetch *fetch = slot->copy;
        slot->is_old = true;
        if (fetch && fetch->trip.is_running) empty(slot); /* fetched ahead, and never taken */
        if (fetch && status == RECOUP_OK) status = rc_fetch_synchronize(fetch);
    }
    return status;
}

void recoup_window_forget_earlier(recoup_window *window) {
    for (size_t i = 0; !is_inherited(window) && i < window->prefetcher.slots.count; i++)
        if (window->prefetcher.slots.at[i].is_old) empty(&window->prefetcher.slots.at[i]);
}

recoup_status recoup_window_clear(recoup_window *window) {
    for (size_t i = 0; i < window->prefetcher.slots.count; i++)
        if (window->prefetcher.slots.at[i].takers)
            return rc_fail(RECOUP_INVALID, "slot %zu is taken", i);
    RC_TRY(recoup_window_end_pass(window));
    recoup_window_forget_earlier(window);
    return RECOUP_OK;
}

/* --- Groups ---------------------------------------------------------------------------------- */

recoup_status recoup_group_new(recoup_window *window, recoup_home *const *homes, size_t count,
                               recoup_group **group) {
    *group = NULL;
    if (!count) return rc_fail(RECOUP_INVALID, "a group needs at least one home");
    if (!RC_RESERVE(window->groups, window->groups.count + 1)) return rc_no_memory();
    recoup_group *made = rc_calloc(1, sizeof *made + (count * sizeof(rc_member)));
    if (!made) return rc_no_memory();
    *made = (recoup_group){.turn.weights = made, .window = window, .count = count};
    /* On the CPU a file is read straight into the slot, so each home gets whole pages there. */
    bool is_cpu = !window->lane.is_cuda;
    size_t unit = is_cpu ? rc_os_page_bytes() : DEVICE_ALIGNMENT_BYTES;
    for (size_t i = 0; i < count; i++) {
        recoup_home *home = homes[i];
        atomic_fetch_add(&home->references, 1);
        size_t offset = made->room_bytes + (is_cpu ? home->lead_bytes : 0);
        made->members[i] = (rc_member){home, offset};
        made->room_bytes = rc_round_up(offset + home->bytes, unit);
        made->weight_bytes += home->bytes;
        if (home->kind != RC_HOME_PINNED) made->unpinned_bytes += home->bytes;
    }
    *group = window->groups.at[window->groups.count++] = made;
    return RECOUP_OK;
}

size_t recoup_group_bytes(const recoup_group *group) { return group->room_bytes; }

uint64_t recoup_group_fetched_bytes(const recoup_group *group) { return group->fetched_bytes; }

size_t recoup_group_offset(const recoup_group *group, size_t home) {
    return group->members[home].offset;
}

void recoup_groups_order(recoup_group *const *groups, size_t count) {
    for (size_t i = 0; i < count; i++) {
        groups[i]->turn.next[RECOUP_FORWARD] = i + 1 < count ? &groups[i + 1]->turn : NULL;
        groups[i]->turn.next[RECOUP_BACKWARD] = i ? &groups[i - 1]->turn : NULL;
    }
}

void recoup_group_forget(recoup_group *group) {
    const recoup_window *window = group->window;
    for (size_t i = 0; !is_inherited(window) && i < window->prefetcher.slots.count; i++)
        if (window->prefetcher.slots.at[i].weights == group) empty(&window->prefetcher.slots.at[i]);
}

void recoup_group_free(recoup_group *group) {
    if (!group || is_inherited(group->window)) return;
    recoup_window *window = group->window;
    recoup_group_forget(group);
    rc_staging_drain(&window->lane.staging); /* A queued copy may still be reading its homes. */
    const rc_turn *gone = &group->turn;
    size_t kept = 0;
    for (size_t i = 0; i < window->groups.count; i++) {
        recoup_group *other = window->groups.at[i];
        if (other == group) continue;
        for (int way = RECOUP_FORWARD; way <= RECOUP_BACKWARD; way++)
            if (other->turn.next[way] == gone)
                other->turn.next[way] = gone->next[way] == gone ? NULL : gone->next[way];
        window->groups.at[kept++] = other;
    }
    window->groups.count = kept;
    if (window->latest == group) window->latest = NULL;
    for (size_t i = 0; i < group->count; i++) recoup_home_free(group->members[i].home);
    rc_free(group);
}

/* --- The window ------------------------------------------------------------------------------ */

recoup_status recoup_window_new(int device, const recoup_window_host *host,
                                recoup_window **window) {
    *window = NULL;
    if (!host->claim) return rc_fail(RECOUP_INVALID, "a window needs a way to claim memory");
    recoup_window *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->prefetcher = (rc_prefetcher){.fill = fill, .slot_count = RECOUP_DEFAULT_SLOTS};
    made->host = *host;
    made->process = rc_os_process();
    recoup_status status = rc_lane_open(&made->lane, "recoup-weights", device, &made->gauge);
    if (status == RECOUP_OK)
        *window = made;
    else
        recoup_window_free(made);
    return status;
}

void recoup_window_free(recoup_window *window) {
    if (!window || is_inherited(window)) return;
    for (size_t i = 0; i < window->prefetcher.slots.count; i++)
        rc_fetch_free(window->prefetcher.slots.at[i].copy);
    rc_lane_close(&window->lane);
    rc_free(window->prefetcher.slots.at);
    rc_free((void *)window->groups.at);
    rc_free(window);
}

recoup_status recoup_window_set_slots(recoup_window *window, size_t count) {
    if (!count) return rc_fail(RECOUP_INVALID, "a window needs at least one slot");
    window->prefetcher.slot_count = count;
    return RECOUP_OK;
}

recoup_window_info recoup_window_describe(const recoup_window *window) {
    return (recoup_window_info){window->fetched_bytes, window->stall_seconds,
                                rc_link_of(&window->gauge, &window->gauge, 0)};
}
