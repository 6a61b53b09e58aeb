/* When a model's weights are planned again, and how models share the room for them. */
#include "budget/staying.h"
#include "support/rig.h"

enum { ROOM = 10000, BLOCK = 500, INPUT = 100 };

static rc_replanning model;

/* Returns whether the weights were planned before the step. */
static bool step(int64_t input_bytes, int64_t room_bytes) {
    model.input_bytes = input_bytes;
    bool is_planned = model.steps && rc_replanning_take_turn(&model, room_bytes, BLOCK, true);
    rc_replanning_end_step(&model);
    return is_planned;
}

static int start(void **state) {
    (void)state;
    model = (rc_replanning){0};
    for (int i = 0; i < 6; i++) assert_true(step(INPUT, ROOM) == (i == 1 || i == 2));
    return 0;
}

static void test_the_room_has_to_change_by_a_block_even_if_it_drifts(void **state) {
    (void)state;
    assert_false(step(INPUT, ROOM - (BLOCK * 2 / 3)));
    assert_true(step(INPUT, ROOM - (BLOCK * 4 / 3)));
    assert_false(step(INPUT, ROOM - (BLOCK * 4 / 3)));
}

static void
test_a_larger_input_is_planned_for_before_it_runs_and_once_it_is_measured(void **state) {
    (void)state;
    assert_false(step(INPUT / 2, ROOM));
    assert_false(step(INPUT + 1, ROOM));
    assert_true(step(2 * INPUT, ROOM));
    assert_true(step(INPUT, ROOM));
    assert_false(step(2 * INPUT, ROOM));
}

static void test_the_blocks_that_stay_leave_room_for_slots_and_are_evenly_spaced(void **state) {
    (void)state;
    assert_true(rc_staying_share(12 * BLOCK, 12 * BLOCK, BLOCK) == 1);
    assert_true(rc_staying_share(BLOCK, 12 * BLOCK, BLOCK) == 0);
    double share = rc_staying_share(5 * BLOCK, 12 * BLOCK, BLOCK);
    double credit_bytes = 0;
    for (int i = 0; i < 12; i++)
        assert_true(rc_block_stays(&credit_bytes, share, BLOCK) == (i % 4 == 3));
}

#define from_start(test) cmocka_unit_test_setup_teardown(test, start, NULL)

int main(void) {
    const struct CMUnitTest tests[] = {
        from_start(test_the_room_has_to_change_by_a_block_even_if_it_drifts),
        from_start(test_a_larger_input_is_planned_for_before_it_runs_and_once_it_is_measured),
        from_start(test_the_blocks_that_stay_leave_room_for_slots_and_are_evenly_spaced),
    };
    return run_chosen_tests(tests);
}
