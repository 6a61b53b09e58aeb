/* From the sets of held values come four families of options:
 *
 * - each set as it is;
 * - lean sets that also keep all that the block saves last, which its backward needs at once
 *   anyway, so that late in the model they save time at no cost to the peak;
 * - lean sets, *trimmed*: values that lie idle at the peak are dropped, and recomputed when needed;
 * - a sample of the sets with their earliest values offloaded, which have the most time to move.
 *
 * A block that can run again also has re-runs as options. Each is handed the results of more
 * operations than the one before, and skips those operations. */
#include "plan/frontier.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "graph/graph.h"
#include "plan/holds.h"
#include "plan/polish.h"

enum {
    LEAN_SETS = 4,
    TAIL_STEPS = 8,
    OFFLOADED_SETS = 20,
    OFFLOAD_STEPS = 3,
    SKIP_STEPS = 32,
};

#define NOTABLY_FASTER 0.05

static recoup_status add_kept_tails(rc_player *player, uint8_t *fates, int64_t saved_bytes,
                                    rc_options *options) {
    const recoup_graph *graph = player->graph;
    int64_t added_bytes = 0;
    for (recoup_id save = graph->save_count - 1; save >= 0; save--) {
        recoup_id id = graph->saves[save].value;
        if (fates[id] == RECOUP_KEEP) continue;
        fates[id] = RECOUP_KEEP;
        added_bytes += graph->values[id].bytes;
        if (added_bytes * TAIL_STEPS <= saved_bytes) continue;
        added_bytes = 0;
        RC_TRY(rc_options_add(options, player, fates, false));
    }
    return RECOUP_OK;
}

/* Offloads more and more of what `fates` keeps, in the order in which forward lets go of it. */
static recoup_status add_offloading(rc_player *player, uint8_t *fates, bool rerun,
                                    rc_options *options) {
    const recoup_graph *graph = player->graph;
    int64_t movable_bytes = 0;
    for (recoup_id id = 0; id < graph->value_count; id++)
        if (fates[id] == RECOUP_KEEP && rc_is_worth_moving(&graph->values[id]))
            movable_bytes += graph->values[id].bytes;
    int64_t moved_bytes = 0;
    int64_t steps_done = 0;
    for (recoup_id id = 0; id < graph->value_count && movable_bytes > 0; id++) {
        if (fates[id] != RECOUP_KEEP || !rc_is_worth_moving(&graph->values[id])) continue;
        fates[id] = RECOUP_OFFLOAD;
        moved_bytes += graph->values[id].bytes;
        int64_t steps = moved_bytes * OFFLOAD_STEPS / movable_bytes;
        if (steps == steps_done) continue;
        steps_done = steps;
        RC_TRY(rc_options_add(options, player, fates, rerun));
    }
    return RECOUP_OK;
}

/* Adds offloading variants of the options from `first` on, which are more and more trimmed. The
 * last option gets several variants, each offloading more. Each notably faster option gets one that
 * offloads all it can, or a slightly lower limit would force the slowest option. */
static recoup_status offload_trimmed(rc_player *player, size_t first, uint8_t *fates,
                                     rc_options *options) {
    const recoup_graph *graph = player->graph;
    if (first == options->count) return RECOUP_OK;
    size_t last = options->count - 1;
    double seconds = options->at[last].replay_seconds;
    memcpy(fates, options->at[last].fates, graph->value_count);
    RC_TRY(add_offloading(player, fates, false, options));
    for (size_t i = last; i-- > first;) {
        if (options->at[i].replay_seconds > (1 - NOTABLY_FASTER) * seconds) continue;
        seconds = options->at[i].replay_seconds;
        for (recoup_id id = 0; id < graph->value_count; id++) {
            fates[id] = options->at[i].fates[id];
            if (fates[id] == RECOUP_KEEP && rc_is_worth_moving(&graph->values[id]))
                fates[id] = RECOUP_OFFLOAD;
        }
        RC_TRY(rc_options_add(options, player, fates, false));
    }
    return RECOUP_OK;
}

/* The further bytes that a re-run must be handed to skip an operation. 0 if it cannot skip it. */
static int64_t bytes_to_skip(const recoup_graph *graph, const recoup_op *op, const uint8_t *fates) {
    int64_t bytes = 0;
    for (int32_t i = 0; i < op->output_count; i++) {
        recoup_id output = rc_op_outputs(graph, op)[i];
        if (!(graph->values[output].flags & RECOUP_REUSABLE)) continue;
        if (!rc_is_reusable(graph, output) || rc_is_held(fates[output])) return 0;
        bytes += RC_MAX(graph->values[output].bytes, 1);
    }
    return bytes;
}

/* The operation that saves the most time for each byte that is handed over, or NULL. */
static const recoup_op *best_to_skip(const recoup_graph *graph, const uint8_t *fates) {
    const recoup_op *best = NULL;
    double best_merit = 0;
    for (const recoup_op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        int64_t bytes = bytes_to_skip(graph, op, fates);
        if (!bytes || op->seconds / (double)bytes <= best_merit) continue;
        best_merit = op->seconds / (double)bytes;
        best = op;
    }
    return best;
}

static recoup_status add_rerun(rc_player *player, const uint8_t *fates, bool with_offload,
                               uint8_t *scratch, rc_options *options) {
    RC_TRY(rc_options_add(options, player, fates, true));
    memcpy(scratch, options->at[options->count - 1].fates, player->graph->value_count);
    return with_offload ? add_offloading(player, scratch, true, options) : RECOUP_OK;
}

static recoup_status add_reruns(rc_player *player, bool with_offload, uint8_t *scratch,
                                rc_options *options) {
    const recoup_graph *graph = player->graph;
    uint8_t *fates = rc_calloc(graph->value_count, 1);
    if (!fates) return rc_no_memory();
    double skippable_seconds = 0;
    for (const recoup_op *op = graph->ops; op < graph->ops + graph->op_count; op++)
        if (bytes_to_skip(graph, op, fates)) skippable_seconds += op->seconds;
    recoup_status status = add_rerun(player, fates, with_offload, scratch, options);
    double added_seconds = 0;
    for (const recoup_op *op = best_to_skip(graph, fates); op && status == RECOUP_OK;) {
        for (int32_t i = 0; i < op->output_count; i++)
            fates[rc_op_outputs(graph, op)[i]] = RECOUP_KEEP;
        added_seconds += op->seconds;
        op = best_to_skip(graph, fates);
        if (op && added_seconds * SKIP_STEPS < skippable_seconds) continue;
        added_seconds = 0;
        status = add_rerun(player, fates, with_offload, scratch, options);
    }
    rc_free(fates);
    return status;
}

/* Whether a set on the convex hull of bytes against time differs enough from `last`: by 1/`parts`
 * of the range in bytes, or of the longest time. */
static bool is_far_from(const rc_hold *hold, const rc_hold *last, const rc_holds *holds,
                        int parts) {
    if (!hold->on_hull) return false;
    const rc_hold *richest = &holds->at[holds->count - 1];
    return !last || hold == richest ||
           (hold->bytes - last->bytes) * parts > richest->bytes - holds->at[0].bytes ||
           (last->seconds - hold->seconds) * parts > holds->at[0].seconds;
}

static recoup_status add_families(rc_player *player, const rc_holds *holds, unsigned families,
                                  uint8_t *fates, rc_options *options) {
    size_t values = player->graph->value_count;
    bool with_offload = families & RC_OFFLOADING;
    const rc_hold *last = NULL;
    int lean_sets = player->graph->op_count < RC_LARGE_BLOCK_OPS ? LEAN_SETS : LEAN_SETS / 2;
    for (size_t i = 0; i < holds->count; i++) {
        const rc_hold *hold = &holds->at[i];
        bool chosen = is_far_from(hold, last, holds, OFFLOADED_SETS);
        bool lean = chosen && lean_sets-- > 0;
        size_t untrimmed = options->count;
        if (lean && (families & RC_TRIMMED))
            RC_TRY(rc_frontier_trim(player, hold->fates, options));
        else
            RC_TRY(rc_options_add(options, player, hold->fates, false));
        if (!chosen) continue;
        last = hold;
        if (with_offload) {
            RC_TRY(offload_trimmed(player, untrimmed + 1, fates, options));
            RC_TRY(add_offloading(player, memcpy(fates, hold->fates, values), false, options));
        }
        if (lean)
            RC_TRY(add_kept_tails(player, memcpy(fates, hold->fates, values),
                                  holds->at[holds->count - 1].bytes, options));
    }
    if (!(player->graph->flags & RECOUP_RERUNNABLE)) return RECOUP_OK;
    return add_reruns(player, with_offload, fates, options);
}

/* Adds a plain checkpoint: a re-run that skips no operation. A RECOUP_RERUNNABLE block has that
 * option already, from add_reruns. */
static recoup_status add_checkpoint(rc_player *player, bool with_offload, uint8_t *fates,
                                    rc_options *options) {
    if (player->graph->flags & RECOUP_RERUNNABLE) return RECOUP_OK;
    memset(fates, RECOUP_RECOMPUTE, player->graph->value_count);
    return add_rerun(player, fates, with_offload, fates, options);
}

static int by_kept_bytes(const void *left, const void *right) {
    const rc_option *a = left;
    const rc_option *b = right;
    if (a->bytes.kept_bytes != b->bytes.kept_bytes)
        return a->bytes.kept_bytes < b->bytes.kept_bytes ? -1 : 1;
    return (a->replay_seconds > b->replay_seconds) - (a->replay_seconds < b->replay_seconds);
}

recoup_status rc_frontier_find(const recoup_graph *graph, unsigned families, rc_options *options) {
    rc_player player;
    RC_TRY(rc_player_init(&player, graph));
    rc_holds holds = {0};
    uint8_t *fates = rc_calloc(graph->value_count, 1);
    recoup_status status = fates ? rc_holds_find(&player, &holds) : rc_no_memory();
    if (status == RECOUP_OK) status = add_families(&player, &holds, families, fates, options);
    if (status == RECOUP_OK) status = rc_polish(&player, families & RC_OFFLOADING, options);
    if (status == RECOUP_OK && (families & RC_CHECKPOINTED))
        status = add_checkpoint(&player, families & RC_OFFLOADING, fates, options);
    if (status == RECOUP_OK)
        qsort(options->at, options->count, sizeof *options->at, by_kept_bytes);
    else
        rc_options_clear(options);
    rc_free(fates);
    rc_holds_clear(&holds);
    rc_player_clear(&player);
    return status;
}
