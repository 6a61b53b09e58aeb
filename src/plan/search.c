/* rc_choose can only guess at stalls. So it is run with several settings (rc_terms), from leaving
 * no room for transfers to leaving much, and the simulator picks the best result. */
#include "plan/search.h"

#include "base/error.h"
#include "plan/choose.h"
#include "plan/price.h"
#include "plan/simulate.h"

enum { COARSE_BUCKETS = 32, FINE_BUCKETS = 512, FINE_STATES = 8192, SHRINK_ROUNDS = 12 };

/* A simulation of more points than this is slow, so fewer terms are tried. */
enum { LARGE_STEP_POINTS = 30000 };

/* Room for transfers under the fixed policies, in units of the largest value. */
enum { FIXED_WINDOW = 2 };

typedef struct planner {
    rc_problem problem;
    const recoup_request *request;
    const rc_placement *placement;
    const rc_option **chosen;
    rc_plan *best;
    double best_cost_seconds;
    rc_terms best_terms;
} planner;

static bool is_better(const planner *p, const recoup_plan *plan, int64_t limit_bytes) {
    const recoup_plan *best = &p->best->shown;
    if (plan->peak_bytes > limit_bytes || best->peak_bytes > limit_bytes)
        return plan->peak_bytes < best->peak_bytes;
    return rc_plan_cost_seconds(plan, p->request) < p->best_cost_seconds;
}

static bool cannot_beat_best(const planner *p, int64_t limit_bytes) {
    if (!p->best || p->best->shown.peak_bytes > limit_bytes) return false;
    double seconds = p->best->shown.plain_seconds;
    for (size_t i = 0; i < p->problem.profile->calls.count; i++)
        seconds += p->chosen[i]->replay_seconds * p->problem.profile->calls.at[i].scale;
    return seconds >= p->best_cost_seconds;
}

/* The simulator fills links in order, so a tier's scarce room (price.h) is hidden from it unless
 * `chosen` needs that room. */
static recoup_request without_spare_scarce_room(const planner *p) {
    recoup_request shown = *p->request;
    int64_t tier_bytes = 0;
    for (size_t i = 0; i < p->problem.profile->calls.count; i++)
        tier_bytes += rc_scaled(&p->problem.profile->calls.at[i], p->chosen[i]->tier_bytes);
    int64_t ample_bytes = 0;
    for (size_t i = 0; i < p->problem.link_count; i++)
        ample_bytes += rc_ample_bytes(&shown.links[i]);
    /* A value cannot be split between tiers, so each tier may waste up to one value's size. */
    if (tier_bytes + ((int64_t)shown.link_count * p->problem.largest_bytes) > ample_bytes)
        return shown;
    for (size_t i = 0; i < shown.link_count; i++)
        if (shown.links[i].frugal)
            shown.links[i].capacity_bytes = (size_t)rc_ample_bytes(&shown.links[i]);
    return shown;
}

/* Simulates `chosen`, and keeps the result if it is the best so far. */
static recoup_status judge(planner *p, const rc_terms *terms, int64_t limit_bytes,
                           int64_t *peak_bytes) {
    rc_plan *plan = NULL;
    recoup_request request = without_spare_scarce_room(p);
    RC_TRY(rc_simulate(p->problem.profile, p->chosen, &request, p->placement, limit_bytes, &plan));
    *peak_bytes = plan->shown.peak_bytes;
    if (p->best && !is_better(p, &plan->shown, limit_bytes)) {
        rc_plan_free(plan);
        return RECOUP_OK;
    }
    rc_plan_free(p->best);
    p->best = plan;
    p->best_cost_seconds = rc_plan_cost_seconds(&plan->shown, p->request);
    p->best_terms = *terms;
    return RECOUP_OK;
}

/* rc_choose does not count what calls still hold after their backward. If the simulated peak is
 * over the limit, rc_choose is run again with a lower limit. */
static recoup_status try_terms(planner *p, rc_terms *terms, int64_t floor_bytes) {
    int64_t limit_bytes = terms->limit_bytes;
    int64_t peak_bytes = INT64_MAX;
    for (int round = 0; round < SHRINK_ROUNDS && peak_bytes > limit_bytes; round++) {
        bool found = false;
        RC_TRY(rc_choose(&p->problem, terms, p->chosen, &found));
        if (!found || cannot_beat_best(p, limit_bytes)) break;
        RC_TRY(judge(p, terms, limit_bytes, &peak_bytes));
        if (terms->limit_bytes <= floor_bytes) break;
        int64_t lower_bytes = terms->limit_bytes - ((peak_bytes - limit_bytes) * (round + 1));
        terms->limit_bytes = RC_MAX(lower_bytes, floor_bytes);
    }
    terms->limit_bytes = limit_bytes;
    return RECOUP_OK;
}

static recoup_status try_windows(planner *p, rc_terms terms, int64_t floor_bytes) {
    static const double windows[] = {0, 0.25, 0.5, 1, 2, 4};
    for (size_t i = 0; i < sizeof windows / sizeof *windows; i++) {
        if (p->problem.point_count > LARGE_STEP_POINTS && windows[i] != 0 && windows[i] != 2)
            continue;
        terms.window_bytes = (int64_t)(windows[i] * (double)p->problem.largest_bytes);
        RC_TRY(try_terms(p, &terms, floor_bytes));
        if (p->best && p->best->shown.stall_seconds <= 1e-3 * p->best->shown.seconds &&
            p->best->shown.peak_bytes <= terms.limit_bytes)
            return RECOUP_OK;
    }
    terms.window_bytes = 0;
    terms.expects_stalls = true;
    terms.tier_price = 0;
    return try_terms(p, &terms, floor_bytes);
}

/* Unless recording has a cost (`record_seconds`), re-runs are allowed only if the limit cannot be
 * met without them, and they lower the floor enough. */
static recoup_status find_floor(planner *p, rc_terms *terms, int64_t *floor_bytes) {
    RC_TRY(rc_choose_floor(&p->problem, terms, floor_bytes));
    if (*floor_bytes <= terms->limit_bytes) return RECOUP_OK;
    int64_t rerun_bytes = 0;
    terms->may_rerun = true;
    RC_TRY(rc_choose_floor(&p->problem, terms, &rerun_bytes));
    terms->may_rerun =
        rerun_bytes <= terms->limit_bytes || rc_rerun_pays(rerun_bytes, *floor_bytes);
    if (terms->may_rerun) *floor_bytes = rerun_bytes;
    return RECOUP_OK;
}

static recoup_status search(planner *p) {
    size_t calls = p->problem.profile->calls.count;
    rc_terms terms = {.limit_bytes = p->request->limit_bytes,
                      .may_offload = p->problem.can_offload,
                      .buckets = COARSE_BUCKETS};
    int64_t floor_bytes = 0;
    RC_TRY(find_floor(p, &terms, &floor_bytes));
    terms.limit_bytes =
        RC_MAX(RC_MAX(terms.limit_bytes, floor_bytes), p->problem.profile->lead_in_bytes);
    size_t best_links = p->request->link_count;
    for (size_t links = p->request->link_count; p->problem.can_offload && links > 0; links--) {
        double before = p->best ? p->best_cost_seconds : 0;
        rc_problem_use_links(&p->problem, links);
        RC_TRY(try_windows(p, terms, floor_bytes));
        if (p->best && p->best_cost_seconds != before) best_links = links;
    }
    rc_problem_use_links(&p->problem, best_links);
    terms.may_offload = false;
    RC_TRY(try_terms(p, &terms, floor_bytes));
    if (!p->best) return rc_fail(RECOUP_INVALID, "the calls have no option in common");
    rc_terms fine = p->best_terms;
    fine.limit_bytes = terms.limit_bytes;
    fine.buckets = (int)RC_MAX(RC_MIN(FINE_BUCKETS, FINE_STATES / calls), 4 * COARSE_BUCKETS);
    return try_terms(p, &fine, floor_bytes);
}

/* Gives each call that has a choice the option that keeps everything. Returns false if a call must
 * be re-run. */
static bool choose_keeping(planner *p) {
    for (size_t i = 0; i < p->problem.profile->calls.count; i++) {
        const rc_call *call = &p->problem.profile->calls.at[i];
        const rc_options *menu = p->problem.menus[i];
        p->chosen[i] = &menu->at[0];
        if (call->rule != RC_RULE_PLANNED) continue;
        if (call->vote == RC_VOTE_ALWAYS_RERUN) return false;
        for (size_t j = 0; j < menu->count; j++) {
            const rc_option *option = &menu->at[j];
            if (!option->rerun && !option->transfer_count && !option->bytes.recomputed_bytes &&
                option->replay_seconds == 0)
                p->chosen[i] = option;
        }
    }
    return true;
}

static recoup_status make_plan(planner *p) {
    int64_t limit_bytes = p->request->limit_bytes;
    int64_t peak_bytes = 0;
    rc_terms none = {0};
    if (choose_keeping(p)) {
        RC_TRY(judge(p, &none, p->problem.has_choice ? limit_bytes : 0, &peak_bytes));
        p->best->keeps_everything = true;
        if (p->problem.has_choice ? peak_bytes <= limit_bytes : !p->best->shown.transfer_count)
            return RECOUP_OK;
        rc_plan_free(p->best);
        p->best = NULL;
    }
    if (p->problem.has_choice) return search(p);
    return judge(p, &none, peak_bytes + (FIXED_WINDOW * p->problem.largest_bytes), &peak_bytes);
}

static recoup_status plan_among(const recoup_profile *profile, const recoup_request *request,
                                const rc_placement *placement, bool trims, rc_plan **plan) {
    planner p = {.request = request, .placement = placement};
    recoup_status status = rc_problem_init(&p.problem, profile, request, placement, trims);
    if (status == RECOUP_OK)
        status = RC_NEW(p.chosen, profile->calls.count) ? make_plan(&p) : rc_no_memory();
    if (status == RECOUP_OK) {
        p.best->shown.fits =
            !request->limit_bytes || p.best->shown.peak_bytes <= request->limit_bytes;
        *plan = p.best;
    } else {
        rc_plan_free(p.best);
    }
    rc_problem_clear(&p.problem);
    rc_free((void *)p.chosen);
    return status;
}

static recoup_status plan_step(const recoup_profile *profile, const recoup_request *request,
                               const rc_placement *placement, rc_plan **plan) {
    if (rc_has_ample_room(profile, request->limit_bytes)) {
        RC_TRY(plan_among(profile, request, placement, false, plan));
        if ((*plan)->shown.fits) return RECOUP_OK;
        rc_plan_free(*plan);
        *plan = NULL;
    }
    return plan_among(profile, request, placement, true, plan);
}

static void raise_point(recoup_plan *plan, size_t place, int64_t bytes) {
    recoup_point *point = &plan->points[place];
    point->bytes += bytes;
    if (point->bytes <= plan->peak_bytes) return;
    plan->peak_bytes = point->bytes;
    plan->peak_call = point->call;
    plan->peak_in_backward = place > 0;
}

/* No plan changes what comes before the first call or after its backward. A peak there, such as a
 * large embedding's gradient, is no reason to be less lean in between. */
static recoup_status plan_floor(const recoup_profile *profile, const recoup_request *request,
                                const rc_placement *placement, rc_plan **plan) {
    recoup_profile inner = {.calls.count = profile->calls.count};
    inner.calls.at = rc_duplicate(profile->calls.at, inner.calls.count, sizeof *inner.calls.at);
    if (!inner.calls.at) return rc_no_memory();
    int64_t lead_out_bytes = RC_MAX(inner.calls.at[0].measured.after_backward_bytes, 0);
    inner.calls.at[0].measured.after_backward_bytes -= lead_out_bytes;
    recoup_status status = plan_step(&inner, request, placement, plan);
    rc_free(inner.calls.at);
    RC_TRY(status);
    raise_point(&(*plan)->shown, 0, profile->lead_in_bytes);
    raise_point(&(*plan)->shown, (*plan)->shown.point_count - 1, lead_out_bytes);
    return RECOUP_OK;
}

/* The search is not exact: under a limit it may miss a plan that it finds when asked for the floor.
 * So if no plan fits, the floor's plan is tried too. */
recoup_status rc_search(const recoup_profile *profile, const recoup_request *request,
                        const rc_placement *placement, rc_plan **plan) {
    rc_plan *found = NULL;
    if (request->limit_bytes || !profile->calls.count) {
        RC_TRY(plan_step(profile, request, placement, &found));
        *plan = found;
        if (found->shown.fits || !profile->calls.count) return RECOUP_OK;
    }
    recoup_request floor = *request;
    floor.limit_bytes = 0;
    rc_plan *leanest = NULL;
    recoup_status status = plan_floor(profile, &floor, placement, &leanest);
    if (status == RECOUP_OK && found && found->shown.peak_bytes <= leanest->shown.peak_bytes) {
        rc_plan_free(leanest);
        return RECOUP_OK;
    }
    rc_plan_free(found);
    *plan = leanest;
    RC_TRY(status);
    leanest->shown.fits =
        !request->limit_bytes || leanest->shown.peak_bytes <= request->limit_bytes;
    return RECOUP_OK;
}
