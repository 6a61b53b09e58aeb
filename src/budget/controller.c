#include "budget/controller.h"

#include "base/memory.h"
#include "budget/margins.h"

#include <math.h>

/* --- The ceiling, and backing off --- */

/* `lost_bytes` is subtracted twice, because the next plan may lose twice as much to
 * fragmentation. */
int64_t rc_ceiling_bytes(int64_t room_bytes, int64_t lean_bytes, int64_t lost_bytes,
                         int64_t ceded_bytes) {
    int64_t usable_bytes = room_bytes - lost_bytes;
    int64_t spare_bytes = lost_bytes + (int64_t)(RC_SPARE_SHARE * room_bytes) + ceded_bytes;
    int64_t beyond_lean_bytes = RC_MAX(usable_bytes - lean_bytes, 0);
    return usable_bytes - RC_MIN(spare_bytes, (int64_t)((1 - RC_SURE_SHARE) * beyond_lean_bytes));
}

static void limit_caps_to(rc_controller *self, int64_t bytes) {
    if (!self->most_bytes || bytes < self->most_bytes) self->most_bytes = RC_MAX(bytes, 1);
    self->calm_steps = 0;
}

/* The next plan gives up half of what this step took beyond the leanest plan. */
static void note_failure(rc_controller *self, int64_t reached_bytes) {
    int64_t failed_bytes = RC_MAX(reached_bytes, self->latest_bytes);
    if (self->step.cap_bytes) failed_bytes = RC_MIN(failed_bytes, self->step.cap_bytes);
    int64_t lean_bytes = RC_MIN(self->lean_bytes, (int64_t)(failed_bytes / RC_OVERRUN));
    limit_caps_to(self, (lean_bytes + failed_bytes) / 2);
}

static void note_flush(rc_controller *self) {
    int64_t cap_bytes = self->step.cap_bytes;
    if (self->calm_cap_bytes && cap_bytes > self->calm_cap_bytes) {
        limit_caps_to(self, (self->calm_cap_bytes + cap_bytes) / 2); /* blames the raised cap */
        return;
    }
    /* Steps of alternating shapes fill the cache with segments that the other shape cannot use, so
     * each change of shape costs a flush. Only a much leaner plan ends that, and the leanest would
     * cost more than the flushes. So this lowers the ceiling, which RC_SURE_SHARE bounds from
     * below. */
    int64_t ceded_bytes = self->ceded_bytes + (RC_MAX(cap_bytes - self->lean_bytes, 0) / 2);
    self->ceded_bytes = RC_MIN(ceded_bytes, self->highest_bytes);
    self->calm_steps = 0;
}

static void note_calm(rc_controller *self) {
    self->calm_cap_bytes = self->step.cap_bytes;
    if (++self->calm_steps < RC_CALM_STEPS) return;
    self->calm_steps = 0;
    self->ceded_bytes -=
        RC_MIN(self->ceded_bytes, (int64_t)(RC_RETAKEN_SHARE * self->highest_bytes));
    if (self->most_bytes) /* the limit on caps grows until it has no effect */
        self->most_bytes = RC_MIN(
            (int64_t)(RC_RECOVERY * RC_MAX(self->most_bytes, self->lean_bytes)), INT64_MAX / 2);
}

int64_t rc_controller_weights_cap_bytes(const rc_controller *self, int64_t room_bytes) {
    int64_t bytes = rc_ceiling_bytes(room_bytes, self->lean_bytes, self->lost_bytes, 0);
    return (int64_t)(bytes * pow(RC_SHARE_AFTER_FAILURE, self->evictions));
}

/* --- Following a step --- */

/* What emptying the cache could not give back. */
static int64_t stuck_bytes(const rc_counters *now) {
    return now->allocated_bytes + now->inactive_split_bytes + now->pending_bytes;
}

void rc_controller_see(rc_controller *self, const rc_counters *now) {
    rc_seen_step *step = &self->step;
    self->now = *now;
    if (now->allocated_bytes >= step->highest.allocated_bytes) step->highest = *now;
    /* Where the allocator reports no gaps, all reserved memory may be unusable. */
    int64_t occupied_bytes = now->inactive_split_bytes ? stuck_bytes(now) : now->reserved_bytes;
    step->occupied_bytes = RC_MAX(step->occupied_bytes, occupied_bytes);
    step->reserved_bytes = RC_MAX(step->reserved_bytes, now->reserved_bytes);
}

static int64_t spill_bytes(const rc_card *card, const rc_counters *now) {
    return card->spills ? now->reserved_bytes + rc_card_unused_bytes(card, now) : INT64_MAX;
}

/* The allocator empties its cache when the driver refuses, but Windows' driver spills instead. A
 * limit on the allocator would make it empty its cache too, but would crash jobs that must
 * spill. */
static bool flush_ends_spilling(const rc_counters *now, int64_t most_reserved_bytes) {
    return stuck_bytes(now) <= most_reserved_bytes && most_reserved_bytes < now->reserved_bytes;
}

bool rc_controller_prepare(rc_controller *self, const rc_card *card) {
    const rc_counters *now = &self->now;
    if (self->step.phase == RC_STEP_RUNNING) return false;
    /* A first step would split the large segments that an earlier peak has left in the cache, so
     * that they could not be freed. They would also hide how much the step reserves. */
    int64_t idle_bytes = now->reserved_bytes - now->allocated_bytes - now->inactive_split_bytes;
    return (!self->has_advised && idle_bytes > RC_STALE_CACHE_BYTES) ||
           flush_ends_spilling(now, spill_bytes(card, now));
}

/* A first step runs lean anyway, so it gets 0, for no cap, unless it has failed before. */
static int64_t next_cap_bytes(const rc_controller *self, int64_t room_bytes) {
    if (!self->finished_steps) return self->most_bytes;
    int64_t bytes =
        rc_ceiling_bytes(room_bytes, self->lean_bytes, self->lost_bytes, self->ceded_bytes);
    double climb = self->finished_steps == 1 ? RC_FIRST_CLIMB : RC_LATER_CLIMB;
    bytes = RC_MIN(bytes, self->highest_bytes + (int64_t)(climb * (bytes - self->highest_bytes)));
    return RC_MAX(self->most_bytes ? RC_MIN(bytes, self->most_bytes) : bytes, 1);
}

int64_t rc_controller_cap_bytes(rc_controller *self, const rc_card *card, int64_t budget_bytes,
                                int64_t reserve_bytes) {
    rc_seen_step *step = &self->step;
    rc_counters now = self->now;
    rc_card_room room = rc_card_room_of(card, &now);
    if (budget_bytes) room.free_bytes = RC_MIN(room.free_bytes, budget_bytes - room.held_bytes);
    /* A step that is not running yet may be refused, or begin again after weights have moved. So
     * only a running step can be joined. */
    bool joins = step->phase == RC_STEP_RUNNING;
    int64_t added_bytes = joins ? now.allocated_bytes - step->start.allocated_bytes : 0;
    int64_t cap_bytes = next_cap_bytes(self, room.free_bytes - reserve_bytes + added_bytes);
    if (joins) return cap_bytes ? RC_MAX(cap_bytes - added_bytes, 1) : 0;
    *step = (rc_seen_step){.phase = RC_STEP_ADVISED,
                           .start = now,
                           .cap_bytes = cap_bytes,
                           .spill_bytes = spill_bytes(card, &now)};
    rc_controller_see(self, &now);
    self->has_advised = true;
    return cap_bytes;
}

bool rc_controller_note_running(rc_controller *self) {
    if (self->step.phase == RC_NO_STEP) return false;
    self->step.phase = RC_STEP_RUNNING;
    return flush_ends_spilling(&self->now, self->step.spill_bytes);
}

static void measure_loss(rc_controller *self, int64_t peak_bytes) {
    const rc_seen_step *step = &self->step;
    int64_t grown_bytes = step->reserved_bytes - step->start.reserved_bytes;
    int64_t top_bytes = step->start.allocated_bytes + peak_bytes;
    int64_t occupied = RC_MAX(step->occupied_bytes, top_bytes + step->highest.inactive_split_bytes);
    /* The readings may have missed the worst, so half of a cache that had to grow counts too. */
    if (grown_bytes) occupied = RC_MAX(occupied, (top_bytes + step->reserved_bytes) / 2);
    self->highest_bytes = RC_MAX(self->highest_bytes, peak_bytes);
    self->grown_bytes += grown_bytes;
    /* The loss is at most what the cache has grown by. Older gaps are no loss: a deleted model may
     * have left a gap that holds a whole step. */
    int64_t gap_bytes = occupied - step->start.allocated_bytes - self->highest_bytes;
    self->lost_bytes = RC_MAX(self->lost_bytes, RC_MIN(gap_bytes, self->grown_bytes));
}

/* Whether the allocator had to empty its cache, or should have: because memory spilled to RAM, or
 * because the cache left the driver too little where a leaner plan would have left enough. */
static bool has_overflowed(const rc_controller *self, const rc_card *card, int64_t peak_bytes) {
    const rc_seen_step *step = &self->step;
    int64_t drivers_bytes = (int64_t)(RC_DRIVERS_SHARE * card->total_bytes);
    return self->now.retries > step->start.retries || step->reserved_bytes > step->spill_bytes ||
           (self->finished_steps && rc_card_unused_bytes(card, &self->now) < drivers_bytes &&
            peak_bytes - self->lean_bytes > drivers_bytes);
}

bool rc_controller_end_step(rc_controller *self, const rc_card *card, int64_t peak_bytes) {
    rc_seen_step *step = &self->step;
    if (step->phase == RC_NO_STEP) return false;
    step->phase = RC_NO_STEP;
    int64_t reached_bytes = step->highest.allocated_bytes - step->start.allocated_bytes;
    int64_t top_bytes = step->reserved_bytes - step->highest.inactive_split_bytes;
    peak_bytes = RC_MAX(RC_MIN(peak_bytes, top_bytes - step->start.allocated_bytes), reached_bytes);
    measure_loss(self, peak_bytes);
    bool flushes = has_overflowed(self, card, peak_bytes);
    if (!self->finished_steps) {
        /* Failures so far say nothing of later plans. They came from lean steps, as in a search for
         * the batch size, or from cuDNN, which runs out of memory while it tries its algorithms. */
        self->most_bytes = 0;
        self->lean_bytes = self->highest_bytes = peak_bytes;
        self->flushes_anyway = flushes;
    } else {
        if (reached_bytes > RC_OVERRUN * step->cap_bytes)
            self->lean_bytes = RC_MAX(self->lean_bytes, reached_bytes);
        /* The allocator flushes before it fails, and that must not count as well. */
        if (self->now.ooms > step->start.ooms)
            note_failure(self, peak_bytes);
        else if (flushes && !self->flushes_anyway)
            note_flush(self);
        else
            note_calm(self);
    }
    self->finished_steps = RC_MIN(self->finished_steps + 1, 2);
    self->latest_bytes = peak_bytes;
    return flushes; /* if not emptied, this step's segments would fragment the next step */
}

void rc_controller_abandon_step(rc_controller *self, const rc_card *card) {
    rc_seen_step *step = &self->step;
    const rc_counters *now = &self->now;
    if (step->phase == RC_NO_STEP) return;
    step->phase = RC_NO_STEP;
    int64_t most_bytes = now->allocated_bytes + rc_card_room_of(card, now).free_bytes;
    bool seems_full = !now->summed_bytes && step->reserved_bytes > RC_FULL_SHARE * most_bytes;
    if (now->ooms <= step->start.ooms && !seems_full) return;
    int64_t reached_bytes = step->highest.allocated_bytes - step->start.allocated_bytes;
    measure_loss(self, reached_bytes);
    note_failure(self, reached_bytes);
}
