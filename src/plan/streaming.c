/* Weights that stay, and slots, take the same room at every point of the step. So each choice of
 * them leaves a smaller problem for the values, which is solved whole. The choice is two numbers:
 * how many blocks stay, in a fixed order, and how many slots there are. */
#include "plan/streaming.h"

#include "base/error.h"
#include "plan/price.h"
#include "plan/search.h"

/* Other numbers of slots are tried only if compute waits for more than this share of the step, and
 * the plan may let some block stay. If all weights must be streamed, training uses
 * RECOUP_DEFAULT_SLOTS. */
#define NOTABLE_STALL 0.002

/* The number of blocks that stay is searched to this share of its range. */
enum { RESOLUTION = 16 };

typedef struct choice {
    size_t staying; /* of the planned blocks */
    int32_t slots;
} choice;

/* What the weights take under a choice. */
typedef struct room {
    int64_t staying_bytes, slot_bytes;
    int64_t home_bytes[RECOUP_MAX_TIERS];
} room;

typedef struct streamer {
    const recoup_profile *profile;
    const recoup_request *request;
    /* Each block's first call: planned blocks in the order in which they stay, then the others. */
    size_t *blocks;
    size_t block_count, planned_count;
    size_t *first_calls; /* for each call: the first with its weights */
    rc_placement placement;
    int64_t least_value_bytes; /* the lowest peak of the values in any plan so far */
    rc_plan *best;
    choice best_choice;
} streamer;

static bool counts_weights(const rc_call *call) {
    return call->weights != RC_WEIGHTS_IGNORED && call->measured.weight_bytes > 0;
}

/* A block that stays gives the link time to catch up, so staying blocks are spread evenly: the
 * first, the middle, the quarters and so on. Letting one more block stay then moves no other
 * block. */
static void spread(const size_t *calls, size_t count, size_t *blocks) {
    size_t parts = 1;
    while (parts < count) parts *= 2;
    for (size_t turn = 0; turn < parts; turn++) {
        size_t part = 0; /* `turn` with its bits reversed */
        for (size_t bit = 1; bit < parts; bit *= 2) part = (2 * part) + ((turn & bit) != 0);
        size_t place = ((part * count) + parts - 1) / parts;
        if (place * parts < (part + 1) * count) *blocks++ = calls[place];
    }
}

static recoup_status list_blocks(streamer *s) {
    const rc_call *calls = s->profile->calls.at;
    size_t count = s->profile->calls.count;
    size_t *planned = NULL;
    if (!RC_NEW(s->blocks, count) || !RC_NEW(s->first_calls, count) ||
        !RC_NEW(s->placement.homes, count) || !RC_NEW(planned, count))
        return rc_no_memory();
    for (size_t i = 0; i < count; i++) {
        size_t first = 0;
        while (!rc_same_weights(&calls[first], &calls[i])) first++;
        s->first_calls[i] = first;
        if (first == i && counts_weights(&calls[i]) && calls[i].weights == RC_WEIGHTS_PLANNED)
            planned[s->planned_count++] = i;
    }
    spread(planned, s->planned_count, s->blocks);
    rc_free(planned);
    s->block_count = s->planned_count;
    for (size_t i = 0; i < count; i++)
        if (s->first_calls[i] == i && counts_weights(&calls[i]) &&
            calls[i].weights != RC_WEIGHTS_PLANNED)
            s->blocks[s->block_count++] = i;
    return RECOUP_OK;
}

/* Returns the tier for the call's weights, or RECOUP_NONE if no tier has room. Scarce room
 * (price.h) is used last. */
static int32_t take_home(const recoup_request *request, const rc_call *call, room *taken) {
    if (request->streaming.has_home) return request->streaming.home_link;
    int64_t bytes = rc_bytes_in_tier(call->measured.weight_bytes);
    for (int pass = 0; pass < 2; pass++)
        for (size_t tier = 0; tier < request->link_count; tier++) {
            const recoup_link *link = &request->links[tier];
            int64_t room_bytes = pass ? rc_capacity_bytes(link) : rc_ample_bytes(link);
            if (!((call->tiers >> tier) & 1U) || taken->home_bytes[tier] + bytes > room_bytes)
                continue;
            taken->home_bytes[tier] += bytes;
            return (int32_t)tier;
        }
    return RECOUP_NONE;
}

/* Sets `s->placement` for a choice, and returns the memory that the weights then take. */
static room place(streamer *s, choice chosen) {
    room taken = {0};
    int32_t *homes = s->placement.homes;
    for (size_t i = 0; i < s->profile->calls.count; i++) homes[i] = RECOUP_NONE;
    int32_t streamed = 0;
    int64_t largest_bytes = 0;
    for (size_t i = s->block_count; i-- > 0;) {
        size_t index = s->blocks[i];
        const rc_call *call = &s->profile->calls.at[index];
        if (i >= chosen.staying && call->weights != RC_WEIGHTS_STAYING)
            homes[index] = take_home(s->request, call, &taken);
        if (homes[index] == RECOUP_NONE) {
            taken.staying_bytes += call->measured.weight_bytes;
        } else {
            streamed++;
            largest_bytes = RC_MAX(largest_bytes, call->measured.weight_bytes);
        }
    }
    for (size_t i = 0; i < s->profile->calls.count; i++) homes[i] = homes[s->first_calls[i]];
    int32_t slots = s->request->streaming.slots ? s->request->streaming.slots : chosen.slots;
    s->placement.slots = RC_MIN(slots, streamed);
    taken.slot_bytes = s->placement.slots * largest_bytes;
    return taken;
}

static int64_t device_bytes(room taken) { return taken.staying_bytes + taken.slot_bytes; }

static void add_weights(const streamer *s, room taken, recoup_plan *plan) {
    for (size_t i = 0; i < plan->point_count; i++) plan->points[i].bytes += device_bytes(taken);
    for (size_t i = 0; i < plan->call_count; i++)
        plan->calls[i].streamed = s->placement.homes[i] != RECOUP_NONE;
    for (size_t i = 0; i < RECOUP_MAX_TIERS; i++) plan->tier_bytes[i] += taken.home_bytes[i];
    plan->weight_slots = s->placement.slots;
    plan->staying_bytes = taken.staying_bytes;
    plan->slot_bytes = taken.slot_bytes;
    plan->peak_bytes += device_bytes(taken);
    plan->fits = !s->request->limit_bytes || plan->peak_bytes <= s->request->limit_bytes;
}

static bool is_better(const recoup_plan *plan, const recoup_plan *best,
                      const recoup_request *request) {
    int64_t limit_bytes = request->limit_bytes;
    if (RC_MAX(plan->peak_bytes, limit_bytes) != RC_MAX(best->peak_bytes, limit_bytes))
        return plan->peak_bytes < best->peak_bytes;
    return rc_plan_cost_seconds(plan, request) < rc_plan_cost_seconds(best, request);
}

/* Plans the values in what a choice leaves, or at their floor, and keeps the best result. */
static recoup_status try_choice(streamer *s, choice chosen, bool at_floor) {
    room taken = place(s, chosen);
    recoup_request rest = *s->request;
    rest.limit_bytes = at_floor ? 0 : RC_MAX(rest.limit_bytes - device_bytes(taken), 0);
    for (size_t i = 0; i < rest.link_count; i++)
        rest.links[i].capacity_bytes -= (size_t)taken.home_bytes[i];
    rc_plan *plan = NULL;
    RC_TRY(rc_search(s->profile, &rest, &s->placement, &plan));
    s->least_value_bytes = RC_MIN(s->least_value_bytes, plan->shown.peak_bytes);
    add_weights(s, taken, &plan->shown);
    if (s->best && !is_better(&plan->shown, &s->best->shown, s->request)) {
        rc_plan_free(plan);
        return RECOUP_OK;
    }
    rc_plan_free(s->best);
    s->best = plan;
    s->best_choice = chosen;
    return RECOUP_OK;
}

/* How many choices of staying blocks, from none up, leave `need_bytes` for the values. */
static size_t count_fitting(streamer *s, int32_t slots, int64_t need_bytes) {
    size_t count = 0;
    while (count < s->planned_count + 1 &&
           device_bytes(place(s, (choice){count, slots})) + need_bytes <= s->request->limit_bytes)
        count++;
    return count;
}

/* Each further block that stays saves the same traffic, but adds more recomputing or offloading
 * than the block before. So the cost has a single minimum, and a search with halving steps finds
 * it. */
static recoup_status descend(streamer *s, size_t most) {
    RC_TRY(try_choice(s, (choice){0, RECOUP_DEFAULT_SLOTS}, false));
    if (most) RC_TRY(try_choice(s, (choice){most, RECOUP_DEFAULT_SLOTS}, false));
    for (size_t step = most; step > 1 && step * RESOLUTION > most;) {
        step = (step + 1) / 2;
        size_t from = RC_MIN(s->best_choice.staying, most);
        if (from + step < most)
            RC_TRY(try_choice(s, (choice){from + step, RECOUP_DEFAULT_SLOTS}, false));
        if (from > step && s->best_choice.staying != from + step)
            RC_TRY(try_choice(s, (choice){from - step, RECOUP_DEFAULT_SLOTS}, false));
    }
    return RECOUP_OK;
}

/* Tries `slots` with as many blocks staying as fit beside the best plan's values. */
static recoup_status fill_up(streamer *s, int32_t slots) {
    size_t count = count_fitting(s, slots, rc_value_peak_bytes(&s->best->shown));
    if (!count || (count - 1 == s->best_choice.staying && slots == s->best_choice.slots))
        return RECOUP_OK;
    return try_choice(s, (choice){count - 1, slots}, false);
}

static bool has_planned_call(const recoup_profile *profile) {
    for (size_t i = 0; i < profile->calls.count; i++)
        if (profile->calls.at[i].rule == RC_RULE_PLANNED) return true;
    return false;
}

static recoup_status choose(streamer *s) {
    int64_t limit_bytes = s->request->limit_bytes;
    /* A fixed policy without a limit asks for no floor, so it gets the usual number of slots. */
    choice leanest = {0, limit_bytes || has_planned_call(s->profile) ? 1 : RECOUP_DEFAULT_SLOTS};
    choice richest = {s->planned_count, limit_bytes ? RECOUP_DEFAULT_SLOTS : leanest.slots};
    int64_t richest_bytes = device_bytes(place(s, richest));
    if (richest_bytes < limit_bytes) {
        RC_TRY(try_choice(s, richest, false));
        const rc_plan *plan = s->best;
        if (plan->shown.fits && plan->keeps_everything && !plan->shown.load_count) return RECOUP_OK;
    }
    RC_TRY(try_choice(s, leanest, true));
    if (richest_bytes >= limit_bytes && richest_bytes < s->best->shown.peak_bytes)
        RC_TRY(try_choice(s, richest, true));
    if (s->best->shown.peak_bytes > limit_bytes) return RECOUP_OK;
    size_t count = count_fitting(s, RECOUP_DEFAULT_SLOTS, s->least_value_bytes);
    if (count) RC_TRY(descend(s, count - 1));
    /* If no block stays, the room of a second slot may be better spent on values. */
    if (s->best_choice.staying == 0) RC_TRY(try_choice(s, leanest, false));
    RC_TRY(fill_up(s, s->best_choice.slots));
    const recoup_plan *best = &s->best->shown;
    if (!s->planned_count || !best->load_count ||
        best->stall_seconds <= NOTABLE_STALL * best->seconds)
        return RECOUP_OK;
    /* Where compute waits for the link, a block that stays may be worth more than a slot. */
    RC_TRY(fill_up(s, 1));
    return fill_up(s, RECOUP_DEFAULT_SLOTS + 1);
}

recoup_status rc_streaming_plan(const recoup_profile *profile, const recoup_request *request,
                                rc_plan **plan) {
    bool has_weights = false;
    for (size_t i = 0; i < profile->calls.count; i++)
        has_weights |= counts_weights(&profile->calls.at[i]);
    if (!has_weights) return rc_search(profile, request, NULL, plan);
    streamer s = {.profile = profile, .request = request, .least_value_bytes = INT64_MAX};
    recoup_status status = list_blocks(&s);
    if (status == RECOUP_OK) status = choose(&s);
    if (status == RECOUP_OK)
        *plan = s.best;
    else
        rc_plan_free(s.best);
    rc_free(s.blocks);
    rc_free(s.first_calls);
    rc_free(s.placement.homes);
    return status;
}
