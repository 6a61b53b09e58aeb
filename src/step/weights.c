/* Decides between steps which blocks' weights stay on the device. */
#include "budget/limit.h"
#include "budget/staying.h"
#include "plan/problem.h"
#include "step/learn.h"
#include "step/request.h"

static recoup_status check_weights(const recoup_client *client, const recoup_weights *weights) {
    const recoup_link *link = &weights->link;
    bool is_valid = weights->block_count <= client->blocks.count && weights->slots >= 0 &&
                    weights->slots <= RECOUP_MAX_SLOTS && link->in_bytes_per_second >= 1 &&
                    link->out_bytes_per_second >= 1 && link->latency_seconds >= 0 &&
                    link->compute_seconds_per_byte >= 0;
    for (size_t i = 0; is_valid && i < weights->block_count; i++)
        is_valid = weights->block_bytes[i] >= 0 && weights->block_bytes[i] <= RC_MAX_GRAPH_BYTES &&
                   (!weights->streamed[i] || weights->slots);
    return is_valid ? RECOUP_OK
                    : rc_fail(RECOUP_INVALID, "a number of the weights is out of range");
}

recoup_status recoup_client_set_weights(recoup_client *client, const recoup_weights *weights) {
    RC_TRY(check_weights(client, weights));
    bool has_moved = false;
    bool streams = false;
    for (size_t i = 0; i < weights->block_count; i++) {
        rc_block *block = client->blocks.at[i];
        bool is_streamed = weights->streamed[i] && weights->block_bytes[i];
        has_moved |= is_streamed != block->is_streamed;
        streams |= is_streamed;
        block->weight_bytes = weights->block_bytes[i];
        block->is_streamed = is_streamed;
    }
    client->weights = *weights;
    client->weights.block_bytes = NULL;
    client->weights.streamed = NULL;
    client->weights.link.capacity_bytes = 0;
    if (has_moved || streams) client->ledger->programs.changes++;
    /* Weights have moved to allow for the first step's peak, so it no longer bounds the floor. */
    if (has_moved) client->first_peak_bytes = 0;
    return RECOUP_OK;
}

static double size_of(const rc_trace *trace) {
    double bytes = 0;
    for (size_t i = 0; i < trace->profile.calls.count; i++) {
        const rc_call *call = &trace->profile.calls.at[i];
        const recoup_graph *graph = &call->program->graph;
        for (recoup_id id = 0; id < graph->value_count; id++)
            bytes += call->scale * (double)graph->values[id].bytes;
    }
    return bytes;
}

static rc_trace *largest_trace(const recoup_client *client) {
    const rc_traces *traces = &client->ledger->traces;
    rc_trace *largest = rc_traces_latest(traces, client->id);
    double most_bytes = largest ? size_of(largest) : 0;
    for (size_t i = 0; i < traces->count; i++) {
        double bytes = rc_trace_involves(traces->at[i], client->id) ? size_of(traces->at[i]) : 0;
        if (bytes <= most_bytes) continue;
        most_bytes = bytes;
        largest = traces->at[i];
    }
    return largest;
}

/* One question to the planner. */
typedef struct inquiry {
    recoup_client *client;
    const recoup_weights_request *request;
    rc_trace *trace;
    rc_links links;
    bool *streamed;
    recoup_weights_plan *answer;
} inquiry;

/* What the device holds of the blocks that stay, and for the slots of the streamed blocks. */
static int64_t device_bytes(const inquiry *self, int32_t slots) {
    int64_t staying_bytes = 0;
    int64_t largest_bytes = 0;
    for (size_t i = 0; i < self->client->weights.block_count; i++) {
        int64_t bytes = self->client->blocks.at[i]->weight_bytes;
        if (self->streamed[i])
            largest_bytes = RC_MAX(largest_bytes, bytes);
        else
            staying_bytes += bytes;
    }
    return staying_bytes + (slots * largest_bytes);
}

/* What the values may take once the weights take `weight_bytes`, leaving the cap aside. */
static int64_t room_bytes(const inquiry *self, int64_t weight_bytes) {
    recoup_start start = self->request->start;
    int64_t freed_bytes = self->request->held_bytes - weight_bytes;
    start.held_bytes -= freed_bytes;
    start.free_bytes += freed_bytes;
    return recoup_budget_limit_bytes(self->request->budget, &start) - self->trace->correction_bytes;
}

/* What weights and values should take together, or 0 for the floor. */
static int64_t aim_bytes(const inquiry *self) {
    if (self->request->budget.kind == RECOUP_BUDGET_MIN) return 0;
    int64_t bytes = room_bytes(self, 0);
    int64_t cap_bytes = self->request->start.cap_bytes;
    return RC_MAX(cap_bytes ? RC_MIN(bytes, cap_bytes + self->request->held_bytes) : bytes, 1);
}

static void set_all(const inquiry *self, bool streamed, int32_t slots) {
    for (size_t i = 0; i < self->client->weights.block_count; i++) self->streamed[i] = streamed;
    self->answer->slots = slots;
}

static void set_present(const inquiry *self) {
    for (size_t i = 0; i < self->client->weights.block_count; i++)
        self->streamed[i] = self->client->blocks.at[i]->is_streamed;
    self->answer->slots = self->client->weights.slots;
}

/* Sets `answer->fits`, and returns it: true if the choice so far leaves room for `peak_bytes` times
 * the step's growth. */
static bool judge(const inquiry *self, int64_t peak_bytes) {
    int64_t spare_bytes = room_bytes(self, device_bytes(self, self->answer->slots)) -
                          (int64_t)((double)peak_bytes * self->request->growth);
    self->answer->spare_bytes = RC_MAX(spare_bytes, 0);
    return self->answer->fits = spare_bytes >= 0;
}

static recoup_status find_floor(inquiry *self, int64_t *peak_bytes) {
    rc_plan *plan = NULL;
    self->links.request.limit_bytes = 0;
    RC_TRY(rc_plan_new(&self->trace->profile, &self->links.request, &plan));
    *peak_bytes = RC_MAX(plan->shown.peak_bytes, self->client->first_peak_bytes);
    rc_plan_free(plan);
    return RECOUP_OK;
}

static recoup_status plan_freely(const inquiry *self, rc_plan **plan) {
    recoup_profile *profile = &self->trace->profile;
    recoup_request request = self->links.request;
    int32_t home = rc_request_home(self->client, &self->links, &request);
    request.streaming = (recoup_streaming){.has_home = true, .home_link = RC_MAX(home, 0)};
    request.limit_bytes = aim_bytes(self);
    for (size_t i = 0; i < profile->calls.count; i++)
        if (profile->calls.at[i].client == self->client->id)
            profile->calls.at[i].weights = RC_WEIGHTS_PLANNED;
    recoup_status status = rc_plan_new(profile, &request, plan);
    for (size_t i = 0; i < profile->calls.count; i++)
        profile->calls.at[i].weights = RC_WEIGHTS_IGNORED;
    return status;
}

/* A block that the step never calls is streamed, unless there is room for everything. */
static void take_choice(const inquiry *self, const recoup_plan *plan) {
    int64_t peak_bytes = plan->peak_bytes - plan->staying_bytes - plan->slot_bytes;
    set_all(self, false, 0);
    if (!plan->weight_slots && device_bytes(self, 0) + peak_bytes <= aim_bytes(self)) {
        (void)judge(self, peak_bytes);
        return;
    }
    set_all(self, true, RC_MAX(plan->weight_slots, 1));
    for (size_t i = 0; i < plan->call_count; i++) {
        const rc_call *call = &self->trace->profile.calls.at[i];
        size_t block = (size_t)call->measured.block;
        if (call->client == self->client->id && block < self->client->weights.block_count)
            self->streamed[block] = plan->calls[i].streamed;
    }
    (void)judge(self, peak_bytes);
}

static recoup_status choose(inquiry *self) {
    rc_plan *best = NULL;
    rc_plan *present = NULL;
    RC_TRY(plan_freely(self, &best));
    set_present(self);
    int64_t limit_bytes = aim_bytes(self) - device_bytes(self, self->answer->slots);
    self->links.request.limit_bytes = limit_bytes;
    recoup_status status = RECOUP_OK;
    if (limit_bytes > 0 && best->shown.load_count)
        status =
            rc_request_plan(self->client->ledger, &self->trace->profile, &self->links, &present);
    if (present && present->shown.fits &&
        present->shown.seconds * (1 - RC_LEAST_GAIN) <= best->shown.seconds)
        (void)judge(self, present->shown.peak_bytes);
    else
        take_choice(self, &best->shown);
    rc_plan_free(present);
    rc_plan_free(best);
    return status;
}

static recoup_status answer(inquiry *self) {
    const recoup_weights_request *request = self->request;
    int64_t floor_bytes = 0;
    if (request->only_if_needed) {
        set_all(self, false, 0);
        /* The last step's peak is known to be enough, and spares most models a search. */
        bool is_latest =
            self->trace == rc_traces_latest(&self->client->ledger->traces, self->client->id);
        if (is_latest && judge(self, self->client->stats.peak_bytes)) return RECOUP_OK;
    }
    if (request->only_if_needed || request->growth > 1) RC_TRY(find_floor(self, &floor_bytes));
    if (request->only_if_needed && judge(self, floor_bytes)) return RECOUP_OK;
    if (request->growth == 1) return choose(self);
    /* The coming step has not been measured, so if it may not fit, all weights are streamed. */
    set_present(self);
    if (judge(self, (int64_t)((double)floor_bytes * RC_PROJECTION_CAUTION))) return RECOUP_OK;
    set_all(self, true, RECOUP_DEFAULT_SLOTS);
    (void)judge(self, floor_bytes);
    return RECOUP_OK;
}

recoup_status recoup_client_plan_weights(recoup_client *client,
                                         const recoup_weights_request *request, bool *streamed,
                                         recoup_weights_plan *plan) {
    RC_TRY(rc_budget_check(request->budget));
    RC_TRY(rc_start_check(&request->start));
    if (request->budget.kind == RECOUP_BUDGET_EXTRA || !(request->growth >= 1) ||
        request->growth > RC_MOST_GROWTH || request->held_bytes < 0 ||
        request->held_bytes > RC_MAX_GRAPH_BYTES || !client->weights.block_count)
        return rc_fail(RECOUP_INVALID, "the request for the weights is out of range");
    inquiry self = {.client = client, .request = request, .trace = largest_trace(client)};
    self.streamed = streamed;
    self.answer = plan;
    *plan = (recoup_weights_plan){0};
    if (!self.trace) return RECOUP_OK;
    rc_learn_times(client->ledger);
    rc_request_for(client->ledger, &self.trace->profile, &self.links);
    recoup_status status = answer(&self);
    plan->is_made = status == RECOUP_OK;
    rc_links_clear(&self.links);
    return status;
}

/* With RC_RULE_PLANNED, each call keeps the rule of its own policy. */
static recoup_status plan_floor(const recoup_client *client, rc_trace *trace, rc_rule rule,
                                rc_plan **plan) {
    rc_links links = {0};
    rc_request_for(client->ledger, &trace->profile, &links);
    for (size_t i = 0; rule != RC_RULE_PLANNED && i < trace->profile.calls.count; i++)
        trace->profile.calls.at[i].rule = rule;
    recoup_status status = rc_plan_new(&trace->profile, &links.request, plan);
    rc_links_clear(&links);
    return status;
}

recoup_status recoup_client_weights_pace(recoup_client *client, recoup_weights_pace *pace) {
    *pace = (recoup_weights_pace){0};
    rc_trace *trace = largest_trace(client);
    if (!trace) return RECOUP_OK;
    rc_learn_times(client->ledger);
    rc_plan *plan = NULL;
    RC_TRY(plan_floor(client, trace, RC_RULE_RECOMPUTE_OFFLOAD, &plan));
    for (size_t i = 0; i < RECOUP_MAX_TIERS; i++) pace->tier_bytes += plan->shown.tier_bytes[i];
    rc_plan_free(plan);
    double bytes = 0;
    double seconds = 0;
    for (size_t i = 0; i < trace->profile.calls.count; i++) {
        const rc_call *call = &trace->profile.calls.at[i];
        if (call->client != client->id) continue;
        bytes += (double)call->measured.weight_bytes;
        seconds += call->scale * rc_work_of(&call->program->graph).forward_seconds;
    }
    if (seconds > 0) pace->bytes_per_second = bytes / seconds;
    return RECOUP_OK;
}

recoup_status recoup_client_streamed_floor(recoup_client *client, const recoup_start *start,
                                           int64_t *bytes) {
    RC_TRY(rc_start_check(start));
    rc_trace *trace = rc_traces_latest(&client->ledger->traces, client->id);
    if (!trace) return rc_fail(RECOUP_INVALID, "there is no floor before a step has finished");
    rc_plan *plan = NULL;
    RC_TRY(plan_floor(client, trace, RC_RULE_PLANNED, &plan));
    recoup_start lighter = *start;
    int64_t slot_bytes = 0;
    for (size_t i = 0; i < client->blocks.count; i++) {
        const rc_block *block = client->blocks.at[i];
        if (block->is_streamed) continue;
        lighter.held_bytes -= block->weight_bytes;
        slot_bytes = RC_MAX(slot_bytes, block->weight_bytes);
    }
    lighter.held_bytes = RC_MAX(lighter.held_bytes, 0) + slot_bytes;
    *bytes = recoup_budget_floor_bytes(client->budget.kind, &lighter,
                                       RC_MAX(plan->shown.peak_bytes, client->first_peak_bytes));
    rc_plan_free(plan);
    return RECOUP_OK;
}
