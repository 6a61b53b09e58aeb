#include "step/room.h"

#include <math.h>

#include "step/measure.h"
#include "tape/cell.h"
#include "tape/replay.h"

/* Frees values in transfer: waits for outgoing copies, and discards prefetched values, which can be
 * fetched again. */
static void stop_transfers(rc_step_state *step, int64_t most_bytes) {
    for (size_t i = 0; i < step->calls.count && step->meter.moving_bytes; i++) {
        rc_tape *tape = &step->calls.at[i]->tape;
        bool is_current = step->calls.at[i] == step->current;
        for (recoup_id id = 0; id < tape->graph.value_count; id++) {
            if (rc_used_bytes(step) <= most_bytes) return;
            rc_cell_settle_out(tape, id);
            if (tape->cells.at[id].place.motion == RC_COMING_IN && !is_current)
                rc_cell_release(tape, id);
        }
    }
}

/* A tie goes to the earliest call, because coming calls copy the fates of the latest. */
static recoup_tape *call_with_cheapest_drop(const rc_step_state *step) {
    recoup_tape *best = NULL;
    for (size_t i = 0; i < step->calls.count; i++) {
        recoup_tape *call = step->calls.at[i];
        if (!rc_tape_can_shed(&call->tape) || call == step->current) continue;
        if (call->cheapest_at_bytes != call->tape.held_bytes) {
            call->cheapest = rc_tape_cheapest_drop(&call->tape);
            call->cheapest_at_bytes = call->tape.held_bytes;
        }
        if (call->cheapest.value != RECOUP_NONE &&
            (!best || call->cheapest.seconds_per_byte < best->cheapest.seconds_per_byte))
            best = call;
    }
    return best;
}

/* Offloads a value from the earliest call that has any, unless that costs more than
 * `seconds_per_byte`. Calls before `*first` have nothing left to offload. */
static bool offload_one(const rc_step_state *step, size_t *first, double seconds_per_byte) {
    for (; *first < step->calls.count; ++*first) {
        recoup_tape *call = step->calls.at[*first];
        if (!rc_tape_can_shed(&call->tape) || call == step->current) continue;
        double own_seconds = rc_tiers_round_trip_seconds_per_byte(call->tape.tiers);
        if (own_seconds == HUGE_VAL) continue;
        if (own_seconds > seconds_per_byte) return false;
        if (rc_tape_offload_one(&call->tape)) return true;
    }
    return false;
}

/* Sheds by the engine's own count of held bytes, without reading the meter. Returns whether
 * anything was shed. */
static bool shed_by_count(rc_step_state *step, int64_t most_bytes) {
    int64_t held_bytes = step->meter.held_bytes;
    bool has_shed = false;
    size_t first = 0;
    stop_transfers(step, most_bytes);
    for (size_t i = 0; i < step->calls.count && rc_used_bytes(step) > most_bytes; i++)
        rc_call_shed_hosts(step->calls.at[i]);
    while (rc_used_bytes(step) > most_bytes) {
        recoup_tape *call = call_with_cheapest_drop(step);
        if (offload_one(step, &first, call ? call->cheapest.seconds_per_byte : HUGE_VAL)) {
            has_shed = true;
            continue;
        }
        if (!call) break;
        has_shed |= rc_tape_drop_cheapest(&call->tape);
        call->cheapest = rc_tape_cheapest_drop(&call->tape);
        call->cheapest_at_bytes = call->tape.held_bytes;
    }
    for (size_t i = 0; i < step->calls.count; i++) {
        rc_tape *tape = &step->calls.at[i]->tape;
        /* If this fails, the first restore tries again. */
        if (rc_tape_can_shed(tape) && !tape->walk.graph) (void)rc_tape_rewalk(tape);
    }
    return has_shed || step->meter.held_bytes < held_bytes;
}

/* The engine's count may be off, as when two calls hold one value, so the meter is read to
 * check. */
bool rc_room_shed_to(recoup_ledger *ledger, int64_t most_bytes) {
    rc_step_state *step = &ledger->step;
    double began_seconds = rc_now_seconds();
    int64_t gap_peak_bytes = step->meter.gap_peak_bytes;
    while (rc_used_bytes(step) > most_bytes && shed_by_count(step, most_bytes)) {
        step->has_shed = true;
        rc_measure_poll(ledger);
        rc_meter_read(&step->meter);
    }
    /* The peak since the last reading includes what has just been shed, and must not count as a
     * rise. */
    step->meter.gap_peak_bytes = RC_MAX(gap_peak_bytes, step->meter.level_bytes);
    step->plan_seconds += rc_now_seconds() - began_seconds;
    return rc_used_bytes(step) <= most_bytes;
}
