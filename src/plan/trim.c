#include "plan/trim.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "graph/graph.h"

enum { TRIM_ROUNDS = 24, TRIM_CANDIDATES = 5 };

/* Trimming stops once replays take as long as this many forward passes, and leaves out values that
 * are smaller than this share of the peak. */
#define MOST_REPLAY_PASSES 3.0
#define LEAST_TRIM_GAIN 0.01

typedef struct trimmer {
    rc_player *player;
    rc_option current, trial, best;
    bool *idle, *resident;
    recoup_id *stack;
    int32_t peak_at;
    double *merits; /* for each value: merit_of_trial, when the value was last tried */
} trimmer;

/* Recomputing a value for each use frees little if its inputs are then held instead. So its
 * ancestors are recomputed for each use too. Returns whether there were any. */
static bool recompute_ancestors_too(trimmer *t, recoup_id value) {
    const recoup_graph *graph = t->player->graph;
    bool found = false;
    size_t depth = 0;
    t->stack[depth++] = value;
    while (depth) {
        const recoup_op *op = &graph->ops[graph->values[t->stack[--depth]].maker];
        for (int32_t i = 0; i < op->input_count; i++) {
            recoup_id input = rc_op_inputs(graph, op)[i];
            if (t->trial.fates[input] != RECOUP_RECOMPUTE || t->resident[input]) continue;
            t->trial.fates[input] = RECOUP_RECOMPUTE_EACH;
            t->stack[depth++] = input;
            found = true;
        }
    }
    return found;
}

static bool is_more_promising(const trimmer *t, recoup_id id, recoup_id than) {
    if (t->merits[id] != t->merits[than]) return t->merits[id] > t->merits[than];
    return t->player->graph->values[id].bytes >= t->player->graph->values[than].bytes;
}

static recoup_id take_most_promising(trimmer *t) {
    recoup_id taken = RECOUP_NONE;
    for (recoup_id id = 0; id < t->player->graph->value_count; id++)
        if (t->idle[id] && t->current.fates[id] == RECOUP_RECOMPUTE &&
            (taken == RECOUP_NONE || is_more_promising(t, id, taken)))
            taken = id;
    if (taken != RECOUP_NONE) t->idle[taken] = false;
    return taken;
}

/* Bytes freed at the point of the peak, for each second added; 0 if the trial is no use. */
static double merit_of_trial(trimmer *t, double most_seconds) {
    int64_t peak_bytes = t->player->hopeless_peak_bytes = t->current.backward_peak_bytes;
    t->player->hopeless_seconds = most_seconds;
    rc_play(t->player, &t->trial);
    t->player->hopeless_peak_bytes = INT64_MAX;
    t->player->hopeless_seconds = HUGE_VAL;
    double gain = (double)(peak_bytes - t->player->bytes_at[t->peak_at]);
    if (t->trial.backward_peak_bytes > peak_bytes || t->trial.replay_seconds > most_seconds ||
        gain < LEAST_TRIM_GAIN * (double)peak_bytes)
        return 0;
    double added_seconds = t->trial.replay_seconds - t->current.replay_seconds;
    return gain / (RC_MAX(added_seconds, 0) + RC_REPLAY_OVERHEAD_SECONDS);
}

static double try_value(trimmer *t, recoup_id value, double most_seconds) {
    memcpy(t->trial.fates, t->current.fates, t->player->graph->value_count);
    t->trial.fates[value] = RECOUP_RECOMPUTE_EACH;
    double merit = merit_of_trial(t, most_seconds);
    if (merit <= 0 && recompute_ancestors_too(t, value)) merit = merit_of_trial(t, most_seconds);
    return t->merits[value] = merit;
}

/* A merit seldom grows from one round to the next, so few values need to be tried again. */
static bool trim_once(trimmer *t, double most_seconds) {
    size_t values = t->player->graph->value_count;
    if (t->peak_at == RECOUP_NONE) return false;
    memcpy(t->idle, t->resident, values * sizeof *t->idle);
    double best_merit = 0;
    /* Looks further only while nothing has helped. */
    for (int tried = 0; tried < (best_merit > 0 ? 1 : 4) * TRIM_CANDIDATES; tried++) {
        recoup_id value = take_most_promising(t);
        if (value == RECOUP_NONE || (best_merit > 0 && t->merits[value] <= best_merit)) break;
        double merit = try_value(t, value, most_seconds);
        if (merit <= best_merit) continue;
        best_merit = merit;
        memcpy(t->best.fates, t->trial.fates, values);
        t->best.backward_peak_bytes = t->trial.backward_peak_bytes;
    }
    if (best_merit > 0) memcpy(t->current.fates, t->best.fates, values);
    return best_merit > 0;
}

/* Appends `current` as an option, and notes which values lie idle at its peak. */
static recoup_status add_current(trimmer *t, rc_options *options) {
    t->player->idle_at_peak = t->resident;
    t->player->least_peak_bytes = t->best.backward_peak_bytes;
    recoup_status status = rc_options_add(options, t->player, t->current.fates, false);
    t->player->idle_at_peak = NULL;
    RC_TRY(status);
    const rc_option *added = &options->at[options->count - 1];
    memcpy(t->current.fates, added->fates, t->player->graph->value_count);
    t->current.backward_peak_bytes = added->backward_peak_bytes;
    t->current.replay_seconds = added->replay_seconds;
    t->peak_at = t->player->peak_at;
    return RECOUP_OK;
}

static recoup_status trim_rounds(trimmer *t, rc_options *options) {
    const recoup_graph *graph = t->player->graph;
    double most_seconds = 0;
    for (recoup_id id = 0; id < graph->op_count; id++)
        most_seconds += MOST_REPLAY_PASSES * (graph->ops[id].seconds + RC_REPLAY_OVERHEAD_SECONDS);
    RC_TRY(add_current(t, options));
    double least_bytes = LEAST_TRIM_GAIN * (double)t->current.backward_peak_bytes;
    for (recoup_id id = 0; id < graph->value_count; id++)
        t->merits[id] = (double)graph->values[id].bytes >= least_bytes ? HUGE_VAL : 0;
    for (int round = 0; round < TRIM_ROUNDS && trim_once(t, most_seconds); round++) {
        RC_TRY(add_current(t, options));
        rc_option *added = &options->at[options->count - 1];
        if (added->backward_peak_bytes < added[-1].backward_peak_bytes) continue;
        rc_free(added->fates);
        options->count--;
    }
    return RECOUP_OK;
}

recoup_status rc_frontier_trim(rc_player *player, const uint8_t *fates, rc_options *options) {
    size_t values = player->graph->value_count;
    trimmer t = {.player = player,
                 .current.fates = rc_duplicate(fates, values, 1),
                 .best.backward_peak_bytes = RC_NO_BYTES};
    bool allocated = t.current.fates && RC_NEW(t.trial.fates, values) &&
                     RC_NEW(t.best.fates, values) && RC_NEW(t.idle, values) &&
                     RC_NEW(t.resident, values) && RC_NEW(t.stack, values) &&
                     RC_NEW(t.merits, values);
    recoup_status status = allocated ? trim_rounds(&t, options) : rc_no_memory();
    rc_free(t.current.fates);
    rc_free(t.trial.fates);
    rc_free(t.best.fates);
    rc_free(t.idle);
    rc_free(t.resident);
    rc_free(t.stack);
    rc_free(t.merits);
    return status;
}
