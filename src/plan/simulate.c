/* Transfers take whatever room the limit leaves at each point of the step. They are scheduled here
 * for a link several times slower than measured, so the peak never depends on timing: an even
 * slower link makes compute wait. */
#include "plan/simulate.h"

#include <math.h>

#include "plan/layout.h"

#define CAUTION 3.0

/* In each direction. A longer queue hides nothing more, and is slow to simulate. */
enum { MOST_IN_FLIGHT = 96 };

/* What overflows a tier is spread evenly over the step, so that all links work side by side. */
static int32_t pick_tier(const rc_simulation *s, const recoup_transfer *transfer, double progress) {
    unsigned allowed = s->profile->calls.at[transfer->call].tiers;
    int32_t fallback = RECOUP_NONE;
    for (size_t tier = 0; tier < s->request->link_count; tier++) {
        double capacity = (double)s->request->links[tier].capacity_bytes;
        double used = (double)s->plan->shown.tier_bytes[tier];
        if (!((allowed >> tier) & 1U) ||
            used + (double)rc_bytes_in_tier(transfer->bytes) > capacity)
            continue;
        if (used <= capacity * progress) return (int32_t)tier;
        if (fallback == RECOUP_NONE) fallback = (int32_t)tier;
    }
    return fallback;
}

/* A value that found no room in a tier stays on the device, and adds to most points. So the points'
 * bytes are first turned into differences, where adding to a whole range takes two changes. */
static void count_what_stays(rc_simulation *s) {
    const recoup_plan *shown = &s->plan->shown;
    recoup_point *points = s->points;
    for (size_t point = s->point_count; --point > 0;)
        points[point].bytes -= points[point - 1].bytes;
    for (size_t i = 0; i < shown->transfer_count; i++) {
        const rc_course *c = &s->courses[i];
        if (shown->transfers[i].tier != RECOUP_NONE || c->dies >= c->need) continue;
        points[c->dies].bytes += shown->transfers[i].bytes;
        if (c->need < s->point_count) points[c->need].bytes -= shown->transfers[i].bytes;
    }
    for (size_t point = 1; point < s->point_count; point++)
        points[point].bytes += points[point - 1].bytes;
}

static void assign_tiers(rc_simulation *s) {
    recoup_plan *shown = &s->plan->shown;
    double offered = 0;
    bool all_leave = true;
    for (size_t i = 0; i < shown->transfer_count; i++) {
        recoup_transfer *transfer = &shown->transfers[i];
        offered += (double)transfer->bytes;
        transfer->tier =
            pick_tier(s, transfer, offered / ((double)shown->bytes.offloaded_bytes + 1));
        if (transfer->tier != RECOUP_NONE)
            shown->tier_bytes[transfer->tier] += rc_bytes_in_tier(transfer->bytes);
        else
            all_leave = false;
    }
    if (!all_leave) count_what_stays(s);
}

static double duration(const rc_simulation *s, size_t index, bool outgoing) {
    const recoup_transfer *transfer = &s->plan->shown.transfers[index];
    const recoup_link *link = &s->request->links[transfer->tier];
    double rate = outgoing ? link->out_bytes_per_second : link->in_bytes_per_second;
    return link->latency_seconds + ((double)transfer->bytes / rate);
}

static double compute_tax(const rc_simulation *s, size_t index) {
    const recoup_transfer *transfer = &s->plan->shown.transfers[index];
    return (double)transfer->bytes * s->request->links[transfer->tier].compute_seconds_per_byte;
}

/* The outgoing transfers in `queue`, which are not settled yet. To *settle* a transfer is to wait
 * for its end, so that the value's device memory can be freed. */
typedef struct flight {
    size_t count;
    int64_t bytes; /* of the values that only their transfer keeps alive */
    /* Until this point or this time, nothing is settled unless the limit forces it: */
    size_t quiet_until;
    double quiet_until_seconds;
} flight;

/* Settles transfers that must be over, and the oldest ones while the point does not fit. */
static void settle_due(rc_simulation *s, size_t point, flight *in_flight, double *now) {
    recoup_transfer *transfers = s->plan->shown.transfers;
    int64_t *bytes = &s->points[point].bytes;
    if (point < in_flight->quiet_until && *now < in_flight->quiet_until_seconds &&
        *bytes + in_flight->bytes <= s->limit_bytes) {
        *bytes += in_flight->bytes;
        return;
    }
    for (size_t i = 0; i < in_flight->count; i++)
        if (s->courses[s->queue[i]].dies <= point) *bytes += transfers[s->queue[i]].bytes;
    flight rest = {.quiet_until = s->point_count - 1, .quiet_until_seconds = HUGE_VAL};
    for (size_t i = 0; i < in_flight->count; i++) {
        size_t index = s->queue[i];
        rc_course *c = &s->courses[index];
        bool takes_room = c->dies <= point;
        if (!(takes_room && *bytes > s->limit_bytes) && c->cautious_until_seconds > *now &&
            in_flight->count - i <= MOST_IN_FLIGHT && c->need > point &&
            point + 1 < s->point_count) {
            s->queue[rest.count++] = index;
            if (takes_room) rest.bytes += transfers[index].bytes;
            rest.quiet_until = RC_MIN(rest.quiet_until, takes_room ? c->need : c->dies);
            rest.quiet_until_seconds = RC_MIN(rest.quiet_until_seconds, c->cautious_until_seconds);
            continue;
        }
        if (takes_room) *bytes -= transfers[index].bytes;
        c->settle = point;
        *now = RC_MAX(*now, transfers[index].out_until_seconds);
    }
    *in_flight = rest;
}

static double await_weights(rc_simulation *s, size_t point, double now) {
    if (!s->plan->shown.load_count) return now;
    return rc_loader_advance(&s->loader, point, now, s->in_free_at, &s->seconds[point]);
}

/* Fixes where each outgoing transfer is settled, and gives the points their times without fetches.
 */
static void schedule_stores(rc_simulation *s) {
    recoup_plan *shown = &s->plan->shown;
    double link_free[RECOUP_MAX_TIERS] = {0};
    double now = 0;
    size_t next = 0;
    flight in_flight = {0};
    for (size_t point = 0; point < s->point_count; point++) {
        s->points[point].from_seconds = now;
        for (; next < shown->transfer_count && s->courses[next].start <= point; next++) {
            recoup_transfer *transfer = &shown->transfers[next];
            if (transfer->tier == RECOUP_NONE) continue;
            double *free_at = &link_free[transfer->tier];
            transfer->out_from_seconds = RC_MAX(now, *free_at);
            *free_at = transfer->out_until_seconds =
                transfer->out_from_seconds + duration(s, next, true);
            s->courses[next].cautious_until_seconds = now + (CAUTION * (*free_at - now));
            s->seconds[point] += compute_tax(s, next);
            s->queue[in_flight.count++] = next;
            in_flight.quiet_until = 0;
        }
        if (in_flight.count) settle_due(s, point, &in_flight, &now);
        if (point < s->first_backward) now = await_weights(s, point, now);
        s->points[point].stall_seconds = now - s->points[point].from_seconds;
        now += s->seconds[point];
    }
}

static void sort_fetches(rc_simulation *s) {
    rc_plan *plan = s->plan;
    /* Backward needs values nearly in reverse order, so sorting moves each only a short way. */
    for (size_t index = plan->shown.transfer_count; index-- > 0;) {
        size_t need = s->courses[index].need;
        if (plan->shown.transfers[index].tier == RECOUP_NONE || need == s->point_count) continue;
        size_t place = plan->fetch_count++;
        for (; place > 0 && s->courses[plan->fetches[place - 1]].need > need; place--)
            plan->fetches[place] = plan->fetches[place - 1];
        plan->fetches[place] = index;
    }
}

/* A fetch may have to wait for a block's weights, which come over the same link. */
static double longest_load_seconds(const rc_simulation *s, int32_t tier) {
    const recoup_plan *shown = &s->plan->shown;
    int64_t bytes = 0;
    for (size_t i = 0; i < shown->load_count; i++)
        if (shown->loads[i].tier == tier) bytes = RC_MAX(bytes, shown->loads[i].bytes);
    return bytes ? (double)bytes / s->request->links[tier].in_bytes_per_second : 0;
}

static void find_cautious_starts(rc_simulation *s) {
    const rc_plan *plan = s->plan;
    double latest[RECOUP_MAX_TIERS];
    double load_seconds[RECOUP_MAX_TIERS];
    for (int32_t tier = 0; tier < RECOUP_MAX_TIERS; tier++) {
        latest[tier] = 1e300;
        load_seconds[tier] = longest_load_seconds(s, tier);
    }
    for (size_t i = plan->fetch_count; i-- > 0;) {
        size_t index = plan->fetches[i];
        int32_t tier = plan->shown.transfers[index].tier;
        double *start = &latest[tier];
        *start = RC_MIN(*start, s->points[s->courses[index].need].from_seconds) -
                 (CAUTION * duration(s, index, false));
        s->courses[index].cautious_until_seconds = *start - load_seconds[tier];
    }
}

/* The tensor library does not call the engine after a call's last event, so no fetch can start
 * there. */
static bool can_start_fetch(const rc_simulation *s, size_t point) {
    return s->points[point].call == s->points[point + 1].call;
}

/* The latest point from `earliest` on that is early enough, or else the earliest. */
static size_t find_fetch_point(const rc_simulation *s, const rc_course *c, size_t earliest) {
    size_t point = RC_MIN(earliest, c->need);
    for (size_t late = c->need; point < late;) {
        size_t middle = late - ((late - point) / 2);
        if (s->points[middle].from_seconds <= c->cautious_until_seconds)
            point = middle;
        else
            late = middle - 1;
    }
    while (point > earliest && point < c->need && !can_start_fetch(s, point)) point--;
    while (point < c->need && !can_start_fetch(s, point)) point++;
    return point;
}

/* Fetches start in the order in which they are needed. So while a fetch is being placed, a point's
 * memory is its own bytes, less the fetches needed by then, plus all fetches started. `crests`
 * queues the points at which the first two terms come to more than at any later point. */
static void schedule_fetches(rc_simulation *s) {
    const rc_plan *plan = s->plan;
    size_t earliest = s->first_backward;
    size_t seen = earliest;
    size_t first = 0;
    size_t end = 0;
    int64_t started_bytes = 0;
    for (size_t i = 0; i < plan->fetch_count; i++) {
        rc_course *c = &s->courses[plan->fetches[i]];
        for (; seen < c->need; seen++) {
            rc_crest next = {seen, s->points[seen].bytes - started_bytes};
            while (end > first && s->crests[end - 1].bytes <= next.bytes) end--;
            s->crests[end++] = next;
        }
        started_bytes += plan->shown.transfers[plan->fetches[i]].bytes;
        for (; first < end && s->crests[first].bytes + started_bytes > s->limit_bytes; first++)
            earliest = RC_MAX(earliest, s->crests[first].point + 1);
        if (i >= MOST_IN_FLIGHT)
            earliest = RC_MAX(earliest, s->courses[plan->fetches[i - MOST_IN_FLIGHT]].need);
        earliest = c->fetch = find_fetch_point(s, c, RC_MAX(earliest, c->settle));
    }
}

static void play_fetches(rc_simulation *s) {
    rc_plan *plan = s->plan;
    double now = s->points[s->first_backward].from_seconds;
    size_t started = 0;
    size_t arrived = 0;
    int64_t waiting_bytes = 0;
    for (size_t point = s->first_backward; point < s->point_count; point++) {
        s->points[point].from_seconds = now;
        now += s->points[point].stall_seconds;
        double ready_at = await_weights(s, point, now);
        for (; started < plan->fetch_count && s->courses[plan->fetches[started]].fetch <= point;
             started++) {
            size_t index = plan->fetches[started];
            recoup_transfer *transfer = &plan->shown.transfers[index];
            double *free_at = &s->in_free_at[transfer->tier];
            transfer->in_from_seconds = RC_MAX(now, *free_at);
            *free_at = transfer->in_until_seconds =
                transfer->in_from_seconds + duration(s, index, false);
            s->seconds[point] += compute_tax(s, index);
            waiting_bytes += transfer->bytes;
        }
        now = ready_at;
        for (; arrived < started && s->courses[plan->fetches[arrived]].need <= point; arrived++) {
            const recoup_transfer *transfer = &plan->shown.transfers[plan->fetches[arrived]];
            now = RC_MAX(now, transfer->in_until_seconds);
            waiting_bytes -= transfer->bytes;
        }
        s->points[point].bytes += waiting_bytes;
        s->points[point].stall_seconds = now - s->points[point].from_seconds;
        now += s->seconds[point];
    }
    plan->shown.seconds = now;
}

static rc_moment moment_of(const rc_simulation *s, size_t point) {
    if (point >= s->point_count) return RC_NEVER;
    if (point == 0) return 0;
    size_t call = s->points[point].call;
    if (point < s->first_backward)
        return rc_forward_moment(call, (int32_t)(point - s->forward_from[call]));
    return rc_backward_moment(call, (int32_t)(point - s->backward_from[call]));
}

static void sum_up(rc_simulation *s) {
    recoup_plan *shown = &s->plan->shown;
    size_t peak = 0;
    for (size_t point = 0; point < s->point_count; point++) {
        shown->stall_seconds += s->points[point].stall_seconds;
        if (s->points[point].bytes > s->points[peak].bytes) peak = point;
    }
    shown->peak_bytes = s->points[peak].bytes;
    shown->peak_call = s->points[peak].call;
    shown->peak_in_backward = peak >= s->first_backward;
    for (size_t i = 0; i < shown->transfer_count; i++) {
        const rc_course *c = &s->courses[i];
        s->plan->timings[i] =
            (rc_timing){moment_of(s, c->settle), moment_of(s, c->fetch), moment_of(s, c->need)};
    }
}

recoup_status rc_simulate(const recoup_profile *profile, const rc_option *const *options,
                          const recoup_request *request, const rc_placement *placement,
                          int64_t limit_bytes, rc_plan **plan) {
    rc_simulation s = {.profile = profile, .request = request, .limit_bytes = limit_bytes};
    recoup_status status = rc_lay_out(&s, options);
    if (status == RECOUP_OK && placement) {
        s.loader = (rc_loader){.plan = &s.plan->shown, .links = request->links};
        status = rc_loader_list(&s.loader, profile, placement, s.forward_from, s.backward_from);
    }
    if (status == RECOUP_OK) {
        assign_tiers(&s);
        schedule_stores(&s);
        sort_fetches(&s);
        find_cautious_starts(&s);
        schedule_fetches(&s);
        play_fetches(&s);
        sum_up(&s);
        *plan = s.plan;
    } else {
        rc_plan_free(s.plan);
    }
    rc_simulation_clear(&s);
    return status;
}
