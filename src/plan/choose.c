/* A call's memory adds to what all earlier calls keep, in forward and again in backward. So dynamic
 * programming over the calls needs only one state: the bytes kept so far. States are merged into
 * buckets, but each keeps its exact bytes, so every result meets the limit. Room in the tiers is
 * given a price. A greedy pass then uses the memory that the buckets and the price left unused. */
#include "plan/choose.h"

#include <math.h>

#include "base/error.h"
#include "plan/price.h"

#define UNREACHABLE (INT64_MAX / 4)

enum { PRICE_ROUNDS = 7, FLOOR_ROUNDS = 10 };

typedef struct state {
    int64_t kept_bytes;
    double cost;
} state;

typedef struct trail {
    int32_t bucket, offer;
} trail;

typedef struct chooser {
    const rc_problem *problem;
    rc_terms terms;
    size_t calls;
    rc_offers offers;
    size_t *first;  /* for each call, and one more: where its offers start */
    int64_t *rest;  /* for each call, and one more: the least that it and all after it need */
    int64_t *slack; /* scratch, of the same length */
    size_t *picks;
    state *states;
    trail *trails;
    double byte_price; /* roughly what a byte of the limit is worth */
} chooser;

static void chooser_clear(chooser *c) {
    rc_free(c->offers.at);
    rc_free(c->first);
    rc_free(c->rest);
    rc_free(c->slack);
    rc_free(c->picks);
    rc_free(c->states);
    rc_free(c->trails);
}

static recoup_status chooser_init(chooser *c, const rc_problem *problem, const rc_terms *terms) {
    size_t calls = problem->profile->calls.count;
    *c = (chooser){.problem = problem, .terms = *terms, .calls = calls};
    if (!RC_NEW(c->first, calls + 1) || !RC_NEW(c->rest, calls + 1) ||
        !RC_NEW(c->slack, calls + 1) || !RC_NEW(c->picks, calls) ||
        !RC_NEW(c->states, 2 * (size_t)terms->buckets) ||
        !RC_NEW(c->trails, calls * terms->buckets))
        return rc_no_memory();
    RC_TRY(rc_offers_list(problem, terms, &c->offers, c->first));
    c->rest[calls] = RC_NO_BYTES;
    for (size_t index = calls; index-- > 0;) {
        c->rest[index] = UNREACHABLE;
        for (size_t i = c->first[index]; i < c->first[index + 1]; i++) {
            rc_offer *o = &c->offers.at[i];
            if (o->tier_bytes) o->need_bytes += terms->window_bytes;
            int64_t need_bytes = RC_MAX(o->need_bytes, o->kept_bytes + c->rest[index + 1]);
            c->rest[index] = RC_MIN(c->rest[index], need_bytes);
        }
    }
    return RECOUP_OK;
}

/* The call's cheapest offer at these prices. If `most` is given, skips offers that exceed it in any
 * kind of bytes, or in seconds. */
static size_t cheapest(const chooser *c, size_t index, double byte_price, double tier_price,
                       const rc_offer *most) {
    size_t best = c->picks[index];
    double best_cost = HUGE_VAL;
    for (size_t i = c->first[index]; i < c->first[index + 1]; i++) {
        const rc_offer *o = &c->offers.at[i];
        if (most && (o->need_bytes > most->need_bytes || o->kept_bytes > most->kept_bytes ||
                     o->tier_bytes > most->tier_bytes || o->seconds > most->seconds))
            continue;
        double cost = o->seconds + (byte_price * (double)o->kept_bytes) +
                      (tier_price * (double)o->tier_bytes);
        if (cost >= best_cost) continue;
        best_cost = cost;
        best = i;
    }
    return best;
}

/* The price per kept byte at which the calls just fit if each takes its cheapest offer. */
static double find_byte_price(const chooser *c, double tier_price) {
    double low = 1e-14;
    double high = 1e-4;
    size_t stride = 1 + (c->calls / 16);
    double room_bytes = (double)(c->terms.limit_bytes - c->rest[c->calls - 1]);
    for (int round = 0; round < 12; round++) {
        double price = sqrt(low * high);
        double kept_bytes = 0;
        for (size_t index = stride / 2; index + 1 < c->calls; index += stride)
            kept_bytes +=
                (double)c->offers.at[cheapest(c, index, price, tier_price, NULL)].kept_bytes;
        if (kept_bytes * (double)stride > room_bytes)
            low = price;
        else
            high = price;
    }
    return high;
}

static void advance(chooser *c, size_t index, const state *from, state *to) {
    int buckets = c->terms.buckets;
    int64_t limit_bytes = c->terms.limit_bytes;
    int64_t most_kept_bytes = index + 1 < c->calls ? limit_bytes - c->rest[index + 1] : UNREACHABLE;
    double per_byte = (buckets - 1) / ((double)RC_MAX(most_kept_bytes, 0) + 1);
    double byte_price = index + 1 < c->calls ? c->byte_price : 0;
    trail *trails = c->trails + (index * buckets);
    for (int bucket = 0; bucket < buckets; bucket++) to[bucket].cost = HUGE_VAL;
    double least_cost = HUGE_VAL;
    for (int bucket = 0; bucket < buckets; bucket++) {
        state at = from[bucket];
        if (at.cost >= least_cost) continue; /* a state that keeps less is as cheap */
        least_cost = at.cost;
        for (size_t i = c->first[index]; i < c->first[index + 1]; i++) {
            const rc_offer *o = &c->offers.at[i];
            state next = {at.kept_bytes + o->kept_bytes, at.cost + o->cost};
            if (next.kept_bytes > most_kept_bytes || at.kept_bytes + o->need_bytes > limit_bytes)
                continue;
            int place = (int)((double)next.kept_bytes * per_byte);
            if (next.cost + (byte_price * (double)(next.kept_bytes - to[place].kept_bytes)) >=
                to[place].cost)
                continue;
            to[place] = next;
            trails[place] = (trail){bucket, (int32_t)(i - c->first[index])};
        }
    }
}

/* Fills `picks`, and returns the room that they take in the tiers. The limit must be reachable. */
static int64_t solve(chooser *c, double time_weight, double tier_price) {
    int buckets = c->terms.buckets;
    for (size_t i = 0; i < c->offers.count; i++) {
        rc_offer *o = &c->offers.at[i];
        o->cost = (time_weight * o->seconds) + (tier_price * (double)o->tier_bytes);
    }
    c->byte_price = time_weight > 0 ? find_byte_price(c, tier_price) : tier_price;
    state *from = c->states;
    state *to = c->states + buckets;
    for (int bucket = 0; bucket < buckets; bucket++)
        from[bucket] = (state){0, bucket ? HUGE_VAL : 0};
    for (size_t index = 0; index < c->calls; index++) {
        advance(c, index, from, to);
        state *done = from;
        from = to;
        to = done;
    }
    int best = 0;
    for (int bucket = 1; bucket < buckets; bucket++)
        if (from[bucket].cost < from[best].cost) best = bucket;
    int64_t tier_bytes = 0;
    for (size_t index = c->calls; index-- > 0;) {
        trail back = c->trails[(index * buckets) + best];
        c->picks[index] = c->first[index] + back.offer;
        tier_bytes += c->offers.at[c->picks[index]].tier_bytes;
        best = back.bucket;
    }
    return tier_bytes;
}

static bool solve_at_price(chooser *c, double tier_price) {
    return solve(c, 1, tier_price) <= rc_problem_supply_bytes(c->problem, tier_price);
}

/* Raises the tiers' price until the chosen offers fit in the tiers. If the terms already have a
 * price, it is nearly right, so the search is shorter. */
static bool solve_within_capacity(chooser *c) {
    double *price = &c->terms.tier_price;
    bool is_near = *price > 0;
    *price = RC_MAX(*price, rc_problem_least_price(c->problem));
    if (solve_at_price(c, *price)) return true;
    double low = RC_MAX(*price, 1e-13);
    double high = is_near ? 4 * *price : RC_MAX(1e-6, 4 * *price);
    bool fits = false;
    bool picks_fit = false;
    for (int round = 0; round < (is_near ? 2 : PRICE_ROUNDS); round++) {
        double middle = sqrt(low * high);
        picks_fit = solve_at_price(c, middle);
        fits |= picks_fit;
        if (picks_fit)
            high = middle;
        else
            low = middle;
    }
    *price = high;
    if (picks_fit || solve_at_price(c, high)) return true;
    return !fits && solve(c, 0, 1) <= c->problem->capacity_bytes;
}

/* Gives each call in turn a faster option, if the others leave room and it is worth the prices. */
static void spend_slack(chooser *c, double share_of_prices) {
    const rc_offer *offers = c->offers.at;
    int64_t limit_bytes = c->terms.limit_bytes;
    double tier_price =
        RC_MAX(share_of_prices * c->terms.tier_price, rc_problem_least_price(c->problem));
    int64_t room_bytes = rc_problem_supply_bytes(c->problem, tier_price);
    int64_t *kept_before = c->slack;
    kept_before[0] = 0;
    for (size_t index = 0; index < c->calls; index++) {
        kept_before[index + 1] = kept_before[index] + offers[c->picks[index]].kept_bytes;
        room_bytes -= offers[c->picks[index]].tier_bytes;
    }
    room_bytes = RC_MAX(room_bytes, 0);
    int64_t slack_after = UNREACHABLE;
    for (size_t index = c->calls; index-- > 0;) {
        const rc_offer *old = &offers[c->picks[index]];
        rc_offer most = {.need_bytes = limit_bytes - kept_before[index],
                         .kept_bytes = old->kept_bytes + slack_after,
                         .tier_bytes = old->tier_bytes + room_bytes,
                         .seconds = old->seconds};
        c->picks[index] = cheapest(c, index, share_of_prices * c->byte_price, tier_price, &most);
        const rc_offer *now = &offers[c->picks[index]];
        room_bytes = most.tier_bytes - now->tier_bytes;
        slack_after = RC_MIN(most.kept_bytes - now->kept_bytes, most.need_bytes - now->need_bytes);
    }
}

static void spend_at_falling_prices(chooser *c) {
    static const double shares[] = {1, 0.8, 0.6, 0.4, 0.2, 0.1, 0};
    double tier_price = c->terms.tier_price;
    c->byte_price = find_byte_price(c, tier_price);
    /* Add a pass just above the scarce price, since no scarce room is offered below it. */
    double scarce_price = 1.001 * RC_SCARCE_PRICE * c->problem->plain_seconds;
    bool stops = rc_problem_least_price(c->problem) > 0 && tier_price > scarce_price;
    for (size_t i = 0; i < sizeof shares / sizeof *shares; i++) {
        if (stops && shares[i] * tier_price < scarce_price) {
            spend_slack(c, scarce_price / tier_price);
            stops = false;
        }
        spend_slack(c, shares[i]);
    }
}

recoup_status rc_choose(const rc_problem *problem, rc_terms *terms, const rc_option **chosen,
                        bool *found) {
    chooser c;
    recoup_status status = chooser_init(&c, problem, terms);
    *found = status == RECOUP_OK && c.rest[0] <= terms->limit_bytes && solve_within_capacity(&c);
    if (*found) {
        spend_at_falling_prices(&c);
        for (size_t index = 0; index < c.calls; index++)
            chosen[index] = c.offers.at[c.picks[index]].option;
        terms->tier_price = c.terms.tier_price;
    }
    chooser_clear(&c);
    return status;
}

/* The lowest limit at which the choice that offloads least still fits in the tiers. */
static int64_t floor_within_capacity(chooser *c, int64_t floor_without_tiers_bytes) {
    int64_t low = c->rest[0];
    int64_t high = floor_without_tiers_bytes;
    for (int round = 0; round <= FLOOR_ROUNDS && low < high; round++) {
        c->terms.limit_bytes = round ? low + ((high - low) / 2) : low;
        if (solve(c, 0, 1) <= c->problem->capacity_bytes)
            high = c->terms.limit_bytes;
        else
            low = c->terms.limit_bytes + 1;
    }
    return high;
}

recoup_status rc_choose_floor(const rc_problem *problem, const rc_terms *terms,
                              int64_t *floor_bytes) {
    rc_terms without_tiers = *terms;
    without_tiers.may_offload = false;
    chooser c;
    recoup_status status = chooser_init(&c, problem, &without_tiers);
    if (status == RECOUP_OK) *floor_bytes = c.rest[0];
    chooser_clear(&c);
    if (status != RECOUP_OK || !terms->may_offload) return status;
    status = chooser_init(&c, problem, terms);
    if (status == RECOUP_OK) *floor_bytes = floor_within_capacity(&c, *floor_bytes);
    chooser_clear(&c);
    return status;
}
