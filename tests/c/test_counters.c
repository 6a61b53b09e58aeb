/* What is made of an allocator's counters: bounds on the peak, and what is held and free. */
#include "base/memory.h"
#include "budget/counters.h"
#include "support/rig.h"

#define GIB (INT64_C(1) << 30)

static rc_counters now;
static rc_readings readings;
static int64_t true_peak_bytes;

static void change(int64_t bytes) {
    now.allocated_bytes += bytes;
    now.summed_bytes += RC_MAX(bytes, 0);
    now.peak_bytes = RC_MAX(now.peak_bytes, now.allocated_bytes);
    true_peak_bytes = RC_MAX(true_peak_bytes, now.allocated_bytes);
}

static void temporary(int64_t bytes) {
    change(bytes);
    change(-bytes);
}

/* The allocator holds 100 bytes, and once held 1,000. */
static int start(void **state) {
    (void)state;
    now = (rc_counters){.reserved_bytes = GIB};
    change(1000);
    change(-900);
    readings = (rc_readings){.last = now};
    return 0;
}

static void assert_reads(int64_t now_bytes, int64_t most_bytes, int64_t least_bytes) {
    recoup_memory read = rc_readings_take(&readings, readings.collected_bytes, &now);
    assert_int_equal(read.now_bytes, now_bytes);
    assert_int_equal(read.most_bytes, most_bytes);
    assert_int_equal(read.least_bytes, least_bytes);
}

static void test_a_peak_below_an_earlier_one_is_bounded_and_a_new_one_is_exact(void **state) {
    (void)state;
    assert_reads(100, 100, 100);
    temporary(50);
    temporary(50);
    assert_reads(100, 200, 100);
    temporary(600);
    temporary(600);
    assert_reads(100, 1000, 100);
    temporary(2000);
    change(500);
    assert_reads(600, 2100, 2100);
}

static void test_the_users_resets_are_followed(void **state) {
    (void)state;
    now.summed_bytes = 0;
    temporary(70);
    assert_reads(100, 170, 100);
    now.peak_bytes = now.allocated_bytes;
    temporary(40);
    temporary(40);
    assert_reads(100, 140, 140);
}

static void test_what_a_collection_frees_does_not_show(void **state) {
    (void)state;
    rc_readings_note_collection(&readings, &now, true);
    change(-60);
    rc_readings_note_collection(&readings, &now, false);
    assert_reads(100, 100, 100);
    change(50);
    change(-20);
    assert_reads(130, 150, 130);
}

static void test_the_true_peak_always_lies_within_the_bounds(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int reading = 0; reading < 2000; reading++) {
        true_peak_bytes = now.allocated_bytes;
        if (reading % 10 == 9) now.peak_bytes = now.allocated_bytes;
        for (int i = 0; i < reading % 7; i++) {
            random = (random * 6364136223846793005U) + 1442695040888963407U;
            change(RC_MAX((int64_t)(random >> 53) - 1024, -now.allocated_bytes));
        }
        recoup_memory read = rc_readings_take(&readings, readings.collected_bytes, &now);
        assert_int_equal(read.now_bytes, now.allocated_bytes);
        assert_in_range(true_peak_bytes, read.least_bytes, read.most_bytes);
    }
}

static void
test_a_grant_of_windows_bounds_what_is_free_even_before_it_counts_what_is_reserved(void **state) {
    (void)state;
    rc_card card = {.unused_bytes = 20 * GIB,
                    .total_bytes = 24 * GIB,
                    .allowed_share = 1,
                    .has_grant = true,
                    .granted_bytes = 8 * GIB};
    assert_in_range(rc_card_room_of(&card, &now).free_bytes, 7 * GIB, 8 * GIB);
    card.used_grant_bytes = 10 * GIB;
    assert_int_equal(rc_card_room_of(&card, &now).free_bytes, 0);
}

static void test_an_allowed_share_far_above_1_is_no_limit(void **state) {
    (void)state;
    rc_card card = {.unused_bytes = 20 * GIB, .total_bytes = 24 * GIB, .allowed_share = 1e9};
    assert_in_range(rc_card_room_of(&card, &now).free_bytes, 20 * GIB, 21 * GIB);
}

#define from_start(test) cmocka_unit_test_setup_teardown(test, start, NULL)

int main(void) {
    const struct CMUnitTest tests[] = {
        from_start(test_a_peak_below_an_earlier_one_is_bounded_and_a_new_one_is_exact),
        from_start(test_the_users_resets_are_followed),
        from_start(test_what_a_collection_frees_does_not_show),
        from_start(test_the_true_peak_always_lies_within_the_bounds),
        from_start(
            test_a_grant_of_windows_bounds_what_is_free_even_before_it_counts_what_is_reserved),
        from_start(test_an_allowed_share_far_above_1_is_no_limit),
    };
    return run_chosen_tests(tests);
}
