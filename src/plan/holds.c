/* Minimum cuts give the convex hull of bytes against time. A plan mixes hull points across blocks,
 * so the gaps between them matter only for the last few bytes; a local search of bounded effort
 * fills them. */
#include "plan/holds.h"

#include <string.h>

#include "base/error.h"
#include "graph/graph.h"
#include "plan/cut.h"

enum {
    MOST_CUTS = 64,
    RESOLUTION = 96,        /* sets closer than 1/RESOLUTION of the range of bytes are merged */
    SEARCH_EFFORT = 900000, /* operations visited by the local search */
};

typedef struct search {
    rc_player *player;
    const recoup_graph *graph;
    rc_holds *holds;
    uint8_t *trial, *needed;
    int64_t grain_bytes;
    int64_t effort;
} search;

void rc_holds_clear(rc_holds *holds) {
    for (size_t i = 0; i < holds->count; i++) rc_free(holds->at[i].fates);
    rc_free(holds->at);
    *holds = (rc_holds){0};
}

/* Prices `trial`, as rc_player_complete would leave it. */
static rc_hold price_trial(search *s) {
    const recoup_graph *graph = s->graph;
    rc_hold hold = {0};
    memcpy(s->needed, s->player->is_saved, graph->value_count);
    for (recoup_id id = graph->value_count - 1, priced = RECOUP_NONE; id >= 0; id--) {
        if (!s->needed[id]) continue;
        const recoup_value *value = &graph->values[id];
        if (value->maker == RECOUP_NONE || s->trial[id] == RECOUP_KEEP) {
            hold.bytes += rc_own_bytes(value);
        } else if (value->maker != priced) {
            priced = value->maker;
            const recoup_op *op = &graph->ops[priced];
            hold.seconds += op->seconds + RC_REPLAY_OVERHEAD_SECONDS;
            for (int32_t i = 0; i < op->input_count; i++)
                s->needed[rc_op_inputs(graph, op)[i]] = true;
        }
    }
    s->effort += graph->op_count + 1;
    return hold;
}

static recoup_status insert(search *s, size_t place, rc_hold hold) {
    rc_holds *holds = s->holds;
    if (!RC_RESERVE(*holds, holds->count + 1)) return rc_no_memory();
    hold.fates = rc_duplicate(s->trial, s->graph->value_count, 1);
    if (!hold.fates) return rc_no_memory();
    rc_player_complete(s->player, hold.fates, false);
    memmove(holds->at + place + 1, holds->at + place, (holds->count++ - place) * sizeof hold);
    holds->at[place] = hold;
    return RECOUP_OK;
}

static void remove_at(rc_holds *holds, size_t place) {
    rc_free(holds->at[place].fates);
    memmove(holds->at + place, holds->at + place + 1, (--holds->count - place) * sizeof *holds->at);
}

static rc_hold cut_at(search *s, rc_cut *cut, double seconds_per_byte) {
    rc_cut_solve(cut, seconds_per_byte, s->trial);
    rc_hold hold = price_trial(s);
    hold.on_hull = true;
    return hold;
}

/* The index of the hull's unexplored gap of largest area, or `holds->count` if none is left. */
static size_t widest_gap(const rc_holds *holds) {
    size_t widest = holds->count;
    double largest_area = 0;
    for (size_t i = 0; i + 1 < holds->count; i++) {
        const rc_hold *lean = &holds->at[i];
        double area = (double)(lean[1].bytes - lean->bytes) * (lean->seconds - lean[1].seconds);
        if (lean->explored || area <= largest_area) continue;
        largest_area = area;
        widest = i;
    }
    return widest;
}

static recoup_status find_hull(search *s, rc_cut *cut) {
    rc_holds *holds = s->holds;
    for (recoup_id id = 0; id < s->graph->value_count; id++)
        s->trial[id] = s->player->is_saved[id] ? RECOUP_KEEP : RECOUP_RECOMPUTE;
    rc_hold everything = price_trial(s);
    everything.on_hull = true;
    RC_TRY(insert(s, 0, everything));
    double total_seconds = 0;
    for (recoup_id id = 0; id < s->graph->op_count; id++)
        total_seconds += s->graph->ops[id].seconds + RC_REPLAY_OVERHEAD_SECONDS;
    rc_hold leanest = cut_at(s, cut, total_seconds); /* one byte outweighs all the time */
    if (leanest.bytes >= everything.bytes) return RECOUP_OK;
    RC_TRY(insert(s, 0, leanest));
    s->grain_bytes = (everything.bytes - leanest.bytes) / RESOLUTION;
    for (int cuts = 0; cuts < MOST_CUTS; cuts++) {
        size_t gap = widest_gap(holds);
        if (gap == holds->count) break;
        rc_hold lean = holds->at[gap];
        rc_hold rich = holds->at[gap + 1];
        double price = (lean.seconds - rich.seconds) / (double)(rich.bytes - lean.bytes);
        rc_hold found = cut_at(s, cut, price);
        double line = lean.seconds - (price * (double)(found.bytes - lean.bytes));
        bool between = found.bytes > lean.bytes && found.bytes < rich.bytes;
        if (between && found.seconds < line)
            RC_TRY(insert(s, gap + 1, found));
        else
            holds->at[gap].explored = true;
    }
    for (size_t i = 0; i < holds->count; i++) holds->at[i].explored = false;
    return RECOUP_OK;
}

/* Adds `trial` unless a set of about its size is as fast, and removes what it beats. */
static recoup_status offer_trial(search *s) {
    rc_holds *holds = s->holds;
    rc_hold hold = price_trial(s);
    size_t place = 0;
    while (place < holds->count && holds->at[place].bytes <= hold.bytes) place++;
    if (place == 0 || holds->at[place - 1].seconds <= hold.seconds) return RECOUP_OK;
    if (place < holds->count && holds->at[place].bytes - hold.bytes < s->grain_bytes &&
        holds->at[place].seconds <= hold.seconds)
        return RECOUP_OK;
    while (place < holds->count && !holds->at[place].on_hull &&
           holds->at[place].seconds >= hold.seconds)
        remove_at(holds, place);
    const rc_hold *before = &holds->at[place - 1];
    if (!before->on_hull && hold.bytes - before->bytes <= s->grain_bytes) remove_at(holds, --place);
    return insert(s, place, hold);
}

static void set_fates(search *s, const recoup_id *values, int32_t count, uint8_t fate) {
    for (int32_t i = 0; i < count; i++)
        if (rc_may_hold(&s->graph->values[values[i]])) s->trial[values[i]] = fate;
}

/* Tries holding each operation's outputs, or else dropping them with and without its inputs. */
static recoup_status explore(search *s, const uint8_t *fates) {
    const recoup_graph *graph = s->graph;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        const recoup_op *op = &graph->ops[id];
        const recoup_id *outputs = rc_op_outputs(graph, op);
        bool held = false;
        bool replayable = false;
        for (int32_t i = 0; i < op->output_count; i++) {
            if (graph->values[outputs[i]].maker != id) continue;
            replayable = true;
            held |= fates[outputs[i]] == RECOUP_KEEP;
        }
        if (!replayable) continue;
        memcpy(s->trial, fates, graph->value_count);
        set_fates(s, outputs, op->output_count, held ? RECOUP_RECOMPUTE : RECOUP_KEEP);
        RC_TRY(offer_trial(s));
        if (!held) continue;
        set_fates(s, rc_op_inputs(graph, op), op->input_count, RECOUP_KEEP);
        RC_TRY(offer_trial(s));
    }
    return RECOUP_OK;
}

/* The unexplored set beside the widest gap, where a new set would help the most. */
static rc_hold *next_to_explore(const rc_holds *holds) {
    rc_hold *next = NULL;
    double largest_area = -1;
    for (size_t i = 0; i < holds->count; i++) {
        const rc_hold *lean = &holds->at[i ? i - 1 : i];
        const rc_hold *rich = &holds->at[i + 1 < holds->count ? i + 1 : i];
        double area = (double)(rich->bytes - lean->bytes) * (lean->seconds - rich->seconds);
        if (holds->at[i].explored || area <= largest_area) continue;
        largest_area = area;
        next = &holds->at[i];
    }
    return next;
}

static recoup_status fill_gaps(search *s, uint8_t *origin) {
    int64_t most_effort = SEARCH_EFFORT / (s->graph->op_count < RC_LARGE_BLOCK_OPS ? 1 : 3);
    for (s->effort = 0; s->effort < most_effort;) {
        rc_hold *hold = next_to_explore(s->holds);
        if (!hold) break;
        hold->explored = true;
        memcpy(origin, hold->fates, s->graph->value_count);
        RC_TRY(explore(s, origin));
    }
    return RECOUP_OK;
}

recoup_status rc_holds_find(rc_player *player, rc_holds *holds) {
    size_t values = player->graph->value_count;
    uint8_t *scratch = rc_calloc(3, values + 1);
    if (!scratch) return rc_no_memory();
    search s = {player, player->graph, holds, scratch, scratch + values, 0, 0};
    rc_cut *cut = NULL;
    recoup_status status = rc_cut_new(player->graph, &cut);
    if (status == RECOUP_OK) status = find_hull(&s, cut);
    if (status == RECOUP_OK) status = fill_gaps(&s, scratch + (2 * values));
    rc_cut_free(cut);
    rc_free(scratch);
    return status;
}
