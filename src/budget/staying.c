#include "budget/staying.h"

#include "base/memory.h"
#include "budget/margins.h"
#include "recoup/plan.h"

#include <stdlib.h>

/* The first step's times include warm-up, so streamed weights are planned again after the
 * second. */
enum { MEASURED_STEPS = 2 };

double rc_replanning_growth(const rc_replanning *self) {
    if (!self->largest_input_bytes) return 1;
    double growth = (double)self->input_bytes / (double)self->largest_input_bytes;
    return growth > RC_GROWTH_TOLERANCE ? RC_MIN(growth, RC_MOST_GROWTH) : 1;
}

bool rc_replanning_take_turn(rc_replanning *self, int64_t room_bytes, int64_t block_bytes,
                             bool streams) {
    if (!self->knows_room) self->room_bytes = room_bytes;
    int64_t tolerance_bytes = RC_MAX((int64_t)(RC_ROOM_TOLERANCE * room_bytes), block_bytes);
    bool is_due = self->is_due || rc_replanning_growth(self) > 1 ||
                  self->planned_steps < RC_MIN(self->steps, streams ? MEASURED_STEPS : 1) ||
                  llabs(room_bytes - self->room_bytes) > tolerance_bytes;
    if (is_due) self->planned_steps = self->steps;
    self->is_due = false;
    self->knows_room = !is_due;
    return is_due;
}

void rc_replanning_end_step(rc_replanning *self) {
    self->steps++;
    self->is_due |= rc_replanning_growth(self) > 1; /* the step's plan guessed its size */
    self->largest_input_bytes = RC_MAX(self->largest_input_bytes, self->input_bytes);
}

double rc_staying_share(int64_t room_bytes, int64_t total_bytes, int64_t block_bytes) {
    if (room_bytes >= total_bytes) return 1;
    return (double)RC_MAX(room_bytes - (RECOUP_DEFAULT_SLOTS * block_bytes), 0) /
           RC_MAX(total_bytes, 1);
}

bool rc_block_stays(double *credit_bytes, double share, int64_t block_bytes) {
    *credit_bytes += share * block_bytes;
    bool stays = *credit_bytes >= block_bytes;
    if (stays) *credit_bytes -= block_bytes;
    return stays;
}
