/* Plans on a GPU take memory by degrees, leave what fragmentation loses, and back off in trouble.
 * A step here keeps as many values as its cap allows, on a model of a caching allocator. */
#include "base/memory.h"
#include "budget/controller.h"
#include "support/rig.h"

#define GIB (INT64_C(1) << 30)
#define VALUE (INT64_C(100) * MIB)
#define LEAN (20 * VALUE)
/* The card has a context of 1 GiB, 4 GiB of weights, and this much for steps. */
#define ROOM (20 * GIB)
#define WEIGHTS (4 * GIB)
#define FAILED INT64_C(-1)

static struct {
    rc_controller controller;
    rc_counters counters;
    int64_t gap_bytes;      /* that each value pins beside itself */
    int64_t budget_bytes;   /* or 0 */
    int64_t foreign_bytes;  /* of another process */
    int64_t surprise_bytes; /* that a step allocates at its peak, unknown to its plan */
    bool retries;           /* each step makes the allocator empty its cache */
    int flushes;
} gpu;

static int start(void **state) {
    (void)state;
    memset(&gpu, 0, sizeof gpu);
    gpu.counters = (rc_counters){.allocated_bytes = WEIGHTS, .reserved_bytes = WEIGHTS};
    return 0;
}

static int64_t capacity_bytes(void) { return WEIGHTS + ROOM - gpu.foreign_bytes; }

static const rc_card *look(void) {
    static rc_card card = {.total_bytes = GIB + WEIGHTS + ROOM, .allowed_share = 1};
    card.unused_bytes = capacity_bytes() - gpu.counters.reserved_bytes;
    rc_controller_see(&gpu.controller, &gpu.counters);
    return &card;
}

static bool allocate(int64_t bytes, int64_t gap_bytes) {
    rc_counters *now = &gpu.counters;
    int64_t needed_bytes = now->allocated_bytes + now->inactive_split_bytes + bytes + gap_bytes;
    bool fits = needed_bytes <= capacity_bytes();
    now->retries += !fits;
    now->ooms += !fits;
    if (!fits) return false;
    now->allocated_bytes += bytes;
    now->summed_bytes += bytes;
    now->inactive_split_bytes += gap_bytes;
    now->reserved_bytes = RC_MAX(now->reserved_bytes, needed_bytes);
    return true;
}

static void flush_if(bool is_asked) {
    gpu.flushes += is_asked;
    if (is_asked) gpu.counters.reserved_bytes = gpu.counters.allocated_bytes;
}

static int64_t cap(void) {
    flush_if(rc_controller_prepare(&gpu.controller, look()));
    return rc_controller_cap_bytes(&gpu.controller, look(), gpu.budget_bytes, 0);
}

/* Returns the planned peak, or FAILED. */
static int64_t step(void) {
    int64_t cap_bytes = cap();
    int64_t start_bytes = gpu.counters.allocated_bytes;
    int64_t count = RC_MAX(cap_bytes, LEAN) / VALUE;
    bool fits = allocate(count * VALUE, count * gpu.gap_bytes);
    look();
    rc_controller_note_running(&gpu.controller);
    fits = fits && allocate(gpu.surprise_bytes, 0);
    gpu.counters.retries += gpu.retries;
    gpu.counters.allocated_bytes = start_bytes;
    gpu.counters.inactive_split_bytes = 0;
    if (fits)
        flush_if(rc_controller_end_step(&gpu.controller, look(), count * VALUE));
    else
        rc_controller_abandon_step(&gpu.controller, look());
    return fits ? count * VALUE : FAILED;
}

static int64_t steps(int count) {
    int64_t peak_bytes = 0;
    for (int i = 0; i < count; i++) assert_true((peak_bytes = step()) != FAILED);
    return peak_bytes;
}

static int64_t settle(void) { return steps(12); }

static void fail_once(void) {
    gpu.surprise_bytes = ROOM;
    assert_true(step() == FAILED);
    gpu.surprise_bytes = 0;
}

/* What weights and values may take together, if all of the weights could leave. */
static int64_t room_with_weights(void) {
    int64_t room_bytes =
        rc_card_room_of(look(), &gpu.counters).free_bytes + gpu.counters.allocated_bytes;
    return rc_controller_weights_cap_bytes(&gpu.controller, room_bytes);
}

static void move_weights(int64_t added_bytes) {
    gpu.counters.reserved_bytes = gpu.counters.allocated_bytes += added_bytes;
}

static void evict_weights(void) {
    move_weights(-WEIGHTS);
    gpu.controller.evictions++;
}

static void test_memory_is_taken_by_degrees_and_nearly_all_if_none_is_lost(void **state) {
    (void)state;
    int64_t peak_bytes = step();
    assert_int_equal(peak_bytes, LEAN);
    for (int i = 0; i < 5; i++) {
        int64_t next_bytes = step();
        assert_in_range(next_bytes, peak_bytes + 1, i ? ROOM : ROOM / 3);
        peak_bytes = next_bytes;
    }
    assert_in_range(settle(), ROOM * 95 / 100, ROOM * 99 / 100);
    assert_int_equal(gpu.flushes, 0);
}

static void test_no_step_runs_out_however_much_is_lost(void **state) {
    (void)state;
    for (int percent = 10; percent <= 90; percent += 20) {
        start(NULL);
        gpu.gap_bytes = VALUE * percent / 100;
        assert_true(settle() > 2 * LEAN);
    }
}

static void
test_what_is_lost_counts_against_a_stated_budget_and_a_small_one_is_still_used(void **state) {
    (void)state;
    for (int64_t room_bytes = 4 * GIB; room_bytes < ROOM; room_bytes += 7 * GIB) {
        start(NULL);
        gpu.gap_bytes = VALUE / 2;
        gpu.budget_bytes = GIB + WEIGHTS + room_bytes;
        assert_true(settle() > LEAN);
        assert_true(gpu.counters.reserved_bytes <= WEIGHTS + room_bytes);
    }
}

static void test_a_stale_cache_is_emptied_before_the_first_step_only(void **state) {
    (void)state;
    gpu.counters.reserved_bytes += 10 * GIB;
    step();
    assert_int_equal(gpu.counters.reserved_bytes, WEIGHTS + LEAN);
    settle();
    assert_int_equal(gpu.flushes, 1);
}

static void test_each_plan_after_running_out_is_leaner_until_one_fits(void **state) {
    (void)state;
    settle();
    gpu.surprise_bytes = 13 * GIB;
    int failures = 0;
    while (failures < 5 && step() == FAILED) failures++;
    assert_in_range(failures, 1, 3);
    assert_true(settle() > LEAN);
}

static void test_a_failure_makes_plans_leaner_until_all_has_been_calm(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    fail_once();
    int64_t leaner_bytes = settle();
    assert_in_range(leaner_bytes, settled_bytes / 2, settled_bytes * 2 / 3);
    assert_int_equal(steps(80), leaner_bytes);
    assert_true(steps(700) >= settled_bytes);
}

static void test_a_failure_that_a_step_survives_backs_off_no_more_than_a_fatal_one(void **state) {
    (void)state;
    settle();
    fail_once();
    int64_t after_fatal_bytes = settle();
    start(NULL);
    settle();
    int64_t cap_bytes = cap();
    allocate(ROOM + 1, 0);
    rc_controller_end_step(&gpu.controller, look(), cap_bytes);
    assert_in_range(settle(), after_fatal_bytes - VALUE, after_fatal_bytes + VALUE);
}

static void test_the_retry_of_a_failed_step_leaves_free_what_evicted_weights_held(void **state) {
    (void)state;
    settle();
    fail_once();
    int64_t cap_bytes = cap();
    evict_weights();
    assert_true(step() <= cap_bytes);
}

static void test_weights_that_left_for_a_first_step_do_not_all_come_back(void **state) {
    (void)state;
    int64_t before_bytes = room_with_weights();
    fail_once();
    evict_weights();
    step();
    assert_in_range(room_with_weights(), before_bytes * 8 / 10, before_bytes * 95 / 100);
}

static void test_a_neighbour_that_has_caused_a_failure_is_not_counted_twice(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    flush_if(true);
    fail_once();
    gpu.foreign_bytes = 5 * GIB;
    flush_if(true);
    assert_true(settle() > settled_bytes / 2);
}

static void test_a_first_batch_that_was_too_large_is_forgotten(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    start(NULL);
    fail_once();
    assert_int_equal(settle(), settled_bytes);
}

static void test_a_step_without_backward_is_no_failure(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    cap();
    rc_controller_abandon_step(&gpu.controller, look());
    assert_true(step() >= settled_bytes);
}

static void test_a_cache_that_has_filled_the_device_is_emptied_for_other_libraries(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    gpu.surprise_bytes = ROOM - settled_bytes - VALUE;
    step();
    assert_int_equal(gpu.flushes, 1);
    gpu.surprise_bytes = 0;
    assert_true(step() < settled_bytes);
}

static void test_an_upper_bound_above_the_cap_does_not_pass_for_the_leanest_plan(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    int64_t cap_bytes = cap();
    rc_controller_end_step(&gpu.controller, look(), 2 * cap_bytes);
    fail_once();
    assert_true(step() < settled_bytes * 2 / 3);
}

static void test_a_step_counts_from_where_it_really_begins(void **state) {
    (void)state;
    step();
    int64_t cap_bytes = cap();
    move_weights(-2 * GIB);
    assert_in_range(cap(), cap_bytes + 1, cap_bytes + GIB);
}

static void test_a_model_that_joins_a_step_gets_what_is_left_of_its_cap(void **state) {
    (void)state;
    settle();
    int64_t cap_bytes = cap();
    rc_controller_note_running(&gpu.controller);
    allocate(GIB, 0);
    assert_int_equal(cap(), cap_bytes - GIB);
}

static void test_retries_after_the_cap_has_risen_lead_back_to_the_last_calm_plan(void **state) {
    (void)state;
    int64_t calm_bytes = steps(2);
    gpu.retries = true;
    int64_t risen_bytes = step();
    assert_in_range(step(), calm_bytes + 1, risen_bytes - 1);
    assert_true(settle() <= calm_bytes);
}

static void test_retries_that_the_leanest_plan_needs_too_are_not_held_against_others(void **state) {
    (void)state;
    int64_t settled_bytes = settle();
    start(NULL);
    gpu.retries = true;
    assert_true(settle() >= settled_bytes);
}

static void test_endless_retries_make_plans_leaner_but_never_the_leanest(void **state) {
    (void)state;
    int64_t settled_bytes = steps(60);
    gpu.retries = true;
    assert_in_range(steps(40), 2 * LEAN, settled_bytes / 2);
    gpu.retries = false;
    assert_true(steps(700) >= settled_bytes);
}

static void test_failures_while_weights_are_away_do_not_keep_them_away(void **state) {
    (void)state;
    settle();
    int64_t before_bytes = room_with_weights();
    move_weights(-WEIGHTS);
    for (int i = 0; i < 3; i++) fail_once();
    step();
    assert_true(room_with_weights() >= before_bytes * 9 / 10);
}

static void test_weights_that_left_beside_a_neighbour_get_its_room_once_it_has_gone(void **state) {
    (void)state;
    int64_t before_bytes = room_with_weights();
    gpu.foreign_bytes = 12 * GIB;
    fail_once();
    evict_weights();
    gpu.foreign_bytes = 0;
    step();
    assert_true(room_with_weights() >= before_bytes * 8 / 10);
}

static void test_a_raised_budget_is_used_after_retries_under_a_small_one(void **state) {
    (void)state;
    gpu.budget_bytes = GIB + WEIGHTS + (5 * GIB);
    steps(60);
    gpu.retries = true;
    step();
    gpu.retries = false;
    gpu.budget_bytes = 0;
    assert_true(settle() > ROOM * 3 / 4);
}

static void test_retries_never_hold_a_larger_shape_to_its_leanest_plan(void **state) {
    (void)state;
    steps(60);
    gpu.retries = true;
    steps(10);
    int64_t lean_bytes = 12 * GIB;
    cap();
    allocate(lean_bytes, 0);
    look();
    gpu.counters.allocated_bytes -= lean_bytes;
    gpu.counters.retries++;
    flush_if(rc_controller_end_step(&gpu.controller, look(), lean_bytes));
    assert_true(settle() > lean_bytes + GIB);
}

#define from_start(test) cmocka_unit_test_setup_teardown(test, start, NULL)

int main(void) {
    const struct CMUnitTest tests[] = {
        from_start(test_memory_is_taken_by_degrees_and_nearly_all_if_none_is_lost),
        from_start(test_no_step_runs_out_however_much_is_lost),
        from_start(test_what_is_lost_counts_against_a_stated_budget_and_a_small_one_is_still_used),
        from_start(test_a_stale_cache_is_emptied_before_the_first_step_only),
        from_start(test_each_plan_after_running_out_is_leaner_until_one_fits),
        from_start(test_a_failure_makes_plans_leaner_until_all_has_been_calm),
        from_start(test_a_failure_that_a_step_survives_backs_off_no_more_than_a_fatal_one),
        from_start(test_the_retry_of_a_failed_step_leaves_free_what_evicted_weights_held),
        from_start(test_weights_that_left_for_a_first_step_do_not_all_come_back),
        from_start(test_a_neighbour_that_has_caused_a_failure_is_not_counted_twice),
        from_start(test_a_first_batch_that_was_too_large_is_forgotten),
        from_start(test_a_step_without_backward_is_no_failure),
        from_start(test_a_cache_that_has_filled_the_device_is_emptied_for_other_libraries),
        from_start(test_an_upper_bound_above_the_cap_does_not_pass_for_the_leanest_plan),
        from_start(test_a_step_counts_from_where_it_really_begins),
        from_start(test_a_model_that_joins_a_step_gets_what_is_left_of_its_cap),
        from_start(test_retries_after_the_cap_has_risen_lead_back_to_the_last_calm_plan),
        from_start(test_retries_that_the_leanest_plan_needs_too_are_not_held_against_others),
        from_start(test_endless_retries_make_plans_leaner_but_never_the_leanest),
        from_start(test_failures_while_weights_are_away_do_not_keep_them_away),
        from_start(test_weights_that_left_beside_a_neighbour_get_its_room_once_it_has_gone),
        from_start(test_a_raised_budget_is_used_after_retries_under_a_small_one),
        from_start(test_retries_never_hold_a_larger_shape_to_its_leanest_plan),
    };
    return run_chosen_tests(tests);
}
