#include "plan/offers.h"

#include "base/error.h"
#include "graph/graph.h"
#include "plan/price.h"

/* Added to a re-run that only the limit can justify, so that as few as possible are chosen. */
#define LAST_RESORT_SECONDS 1e3

typedef struct lister {
    const rc_problem *problem;
    const rc_terms *terms;
    size_t calls;
    rc_offers *offers;
    size_t *first;
} lister;

static int64_t backward_need_bytes(const rc_call *call, const rc_option *option) {
    const recoup_call *at = &call->measured;
    return RC_MAX(at->backward_level_bytes + rc_scaled(call, option->backward_peak_bytes),
                  at->after_backward_bytes + rc_scaled(call, option->leftover_bytes));
}

int64_t rc_need_bytes(const rc_call *call, const rc_option *option) {
    const recoup_call *at = &call->measured;
    int64_t forward = at->forward_level_bytes + rc_scaled(call, option->forward_peak_bytes);
    int64_t between = at->after_forward_bytes + rc_scaled(call, option->exit_bytes);
    return RC_MAX(RC_MAX(forward, between), backward_need_bytes(call, option));
}

/* Whether a re-run is judged by its time alone, without LAST_RESORT_SECONDS. */
static bool reruns_freely(const lister *l, const rc_call *call) {
    return (call->program->graph.flags & RECOUP_COMPILED) ||
           rc_problem_may_checkpoint(l->problem, call);
}

static bool is_allowed(const lister *l, size_t index, const rc_option *option) {
    const rc_call *call = &l->problem->profile->calls.at[index];
    if (l->problem->menus[index]->count == 1) return true;
    if (option->transfer_count && !(l->terms->may_offload && call->tiers)) return false;
    uint32_t flags = call->program->graph.flags;
    if (call->vote != RC_VOTE_OPEN && (flags & RECOUP_RERUNNABLE))
        return option->rerun == (call->vote == RC_VOTE_ALWAYS_RERUN);
    return !option->rerun || l->terms->may_rerun || reruns_freely(l, call);
}

static double stall_seconds(const lister *l, size_t index, rc_work work, const rc_option *option) {
    const recoup_link *link = &l->problem->link;
    double bytes = (double)option->bytes.offloaded_bytes;
    double latency = option->transfer_count * link->latency_seconds;
    double out = latency + (bytes / link->out_bytes_per_second);
    double in = latency + (bytes / link->in_bytes_per_second);
    if (l->terms->expects_stalls) return out + in;
    double forward = work.forward_seconds;
    double loading = l->problem->loaded_bytes / link->in_bytes_per_second;
    double backward = RC_MAX(work.backward_seconds + option->replay_seconds - loading, 0);
    /* No later call's compute can hide the last call's transfers. */
    if (index + 1 == l->calls) forward = backward = 0;
    /* A link that is nearly full already makes compute wait now and then. */
    double busy = RC_MAX(out - (0.8 * forward), 0) + RC_MAX(in - (0.8 * backward), 0);
    return busy + (RC_TRAFFIC_PRICE * (out + in));
}

static rc_offer offer_of(const lister *l, size_t index, rc_work work, const rc_option *option) {
    const rc_call *call = &l->problem->profile->calls.at[index];
    rc_offer made = {.need_bytes = rc_need_bytes(call, option),
                     .kept_bytes = rc_scaled(call, option->bytes.kept_bytes),
                     .tier_bytes = rc_scaled(call, option->tier_bytes),
                     .seconds = option->replay_seconds,
                     .option = option};
    const recoup_request *request = l->problem->request;
    if (option->rerun && !reruns_freely(l, call)) made.seconds += LAST_RESORT_SECONDS;
    if (rc_pays_for_tape(call, option))
        made.seconds += request->record_seconds * call->program->graph.op_count;
    if (request->frugal)
        made.seconds +=
            RC_DEVICE_PRICE * l->problem->plain_seconds * (double)option->bytes.kept_bytes;
    if (option->transfer_count) {
        made.seconds +=
            stall_seconds(l, index, work, option) +
            (2 * option->transfer_count * RC_REPLAY_OVERHEAD_SECONDS) +
            (2 * (double)option->bytes.offloaded_bytes * l->problem->link.compute_seconds_per_byte);
    }
    return made;
}

static bool beats(const rc_offer *a, const rc_offer *b, bool tiers_are_short) {
    return a->kept_bytes <= b->kept_bytes && a->seconds <= b->seconds &&
           a->option->backward_peak_bytes <= b->option->backward_peak_bytes &&
           a->option->forward_peak_bytes <= b->option->forward_peak_bytes &&
           a->option->exit_bytes <= b->option->exit_bytes &&
           a->option->leftover_bytes <= b->option->leftover_bytes &&
           (tiers_are_short ? a->tier_bytes <= b->tier_bytes : !a->tier_bytes || b->tier_bytes);
}

static bool offers_the_same(const lister *l, size_t index) {
    if (index == 0 || index + 1 == l->calls) return false;
    const rc_call *call = &l->problem->profile->calls.at[index];
    return l->problem->menus[index] == l->problem->menus[index - 1] &&
           call->vote == call[-1].vote && call->tiers == call[-1].tiers &&
           call->scale == call[-1].scale;
}

static recoup_status list_offers(lister *l, size_t index) {
    const rc_options *menu = l->problem->menus[index];
    size_t first = l->first[index];
    if (!RC_RESERVE(*l->offers, first + menu->count)) return rc_no_memory();
    rc_offer *offers = l->offers->at;
    size_t end = first;
    if (offers_the_same(l, index)) {
        const rc_call *call = &l->problem->profile->calls.at[index];
        for (size_t i = l->first[index - 1]; i < first; i++) {
            offers[end] = offers[i];
            offers[end++].need_bytes = rc_need_bytes(call, offers[i].option);
        }
    } else {
        rc_work work = rc_work_of(&l->problem->profile->calls.at[index].program->graph);
        int64_t most_tier_bytes = 0;
        for (size_t i = 0; i < menu->count; i++)
            most_tier_bytes = RC_MAX(most_tier_bytes, menu->at[i].tier_bytes);
        bool tiers_are_short = most_tier_bytes > l->problem->capacity_bytes / (int64_t)l->calls ||
                               rc_problem_least_price(l->problem) > 0;
        for (size_t i = 0; i < menu->count; i++) {
            if (!is_allowed(l, index, &menu->at[i])) continue;
            offers[end] = offer_of(l, index, work, &menu->at[i]);
            size_t rival = end;
            while (rival > first && !beats(&offers[rival - 1], &offers[end], tiers_are_short))
                rival--;
            end += rival == first;
        }
    }
    l->offers->count = l->first[index + 1] = end;
    return RECOUP_OK;
}

static bool is_retained(const rc_call *call) {
    return (call->program->graph.flags & RECOUP_RETAINED) != 0;
}

/* Of the call's options that hold the least after backward, the one with the lowest backward
 * peak. */
static const rc_option *leanest(const lister *l, size_t index) {
    const rc_option *best = &l->problem->menus[index]->at[0];
    for (size_t i = l->first[index]; i < l->first[index + 1]; i++) {
        const rc_option *option = l->offers->at[i].option;
        if (i == l->first[index] || option->leftover_bytes < best->leftover_bytes ||
            (option->leftover_bytes == best->leftover_bytes &&
             option->backward_peak_bytes < best->backward_peak_bytes))
            best = option;
    }
    return best;
}

/* In a retained graph, what a call keeps is still there in the backward of earlier calls. choose.c
 * counts only what earlier calls keep, so each offer's need is raised here, assuming that all other
 * calls take their leanest option. */
static void add_leftovers(const lister *l) {
    const rc_call *calls = l->problem->profile->calls.at;
    int64_t later_bytes = 0; /* that later calls leave behind */
    for (size_t index = 0; index < l->calls; index++)
        if (is_retained(&calls[index]))
            later_bytes += rc_scaled(&calls[index], leanest(l, index)->leftover_bytes);
    int64_t earlier_bytes = 0; /* that an earlier call's backward needs beyond what it keeps */
    for (size_t index = 0; index < l->calls; index++) {
        const rc_call *call = &calls[index];
        if (!is_retained(call)) continue;
        const rc_option *lean = leanest(l, index);
        later_bytes -= rc_scaled(call, lean->leftover_bytes);
        for (size_t i = l->first[index]; i < l->first[index + 1]; i++) {
            rc_offer *offer = &l->offers->at[i];
            int64_t bytes = RC_MAX(backward_need_bytes(call, offer->option),
                                   earlier_bytes + rc_scaled(call, offer->option->leftover_bytes));
            offer->need_bytes = RC_MAX(offer->need_bytes, later_bytes + bytes);
        }
        earlier_bytes = RC_MAX(earlier_bytes, backward_need_bytes(call, lean) -
                                                  rc_scaled(call, lean->bytes.kept_bytes));
    }
}

recoup_status rc_offers_list(const rc_problem *problem, const rc_terms *terms, rc_offers *offers,
                             size_t *first) {
    lister l = {problem, terms, problem->profile->calls.count, offers, first};
    first[0] = offers->count;
    for (size_t index = 0; index < l.calls; index++) RC_TRY(list_offers(&l, index));
    add_leftovers(&l);
    return RECOUP_OK;
}
