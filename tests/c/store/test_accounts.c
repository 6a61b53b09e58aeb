/* The store's arithmetic: room in a space and in RAM, pieces, and the speed of a link. */
#include "store/host_memory.h"
#include "store/space.h"
#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>

static void test_a_space_hands_out_its_lowest_free_bytes(void **state) {
    (void)state;
    enum { BYTES = 300, OWNERS = 12 };
    rc_space space = {0};
    assert_ok(rc_space_add(&space, (rc_extent){0, BYTES}));
    rc_extents owned[OWNERS] = {0};
    size_t owner_of[BYTES] = {0}; /* counted from 1 */
    uint64_t random = 1;
    for (int turn = 0; turn < 3000; turn++) {
        size_t owner = next_random(&random) % OWNERS;
        rc_space_give(&space, &owned[owner]);
        for (size_t at = 0; at < BYTES; at++)
            if (owner_of[at] == owner + 1) owner_of[at] = 0;

        size_t bytes = next_random(&random) % 60;
        if (bytes > space.free_bytes) {
            assert_fails(rc_space_take(&space, bytes, &owned[owner]), RECOUP_FULL, "no room");
            continue;
        }
        assert_ok(rc_space_take(&space, bytes, &owned[owner]));
        size_t lowest = 0;
        for (size_t i = 0; i < owned[owner].count; i++) {
            for (size_t at = 0; at < owned[owner].at[i].bytes; at++, bytes--) {
                while (lowest < BYTES - 1 && owner_of[lowest]) lowest++;
                assert_int_equal(owned[owner].at[i].offset + at, lowest);
                owner_of[lowest] = owner + 1;
            }
        }
        assert_int_equal(bytes, 0);
    }
    for (size_t owner = 0; owner < OWNERS; owner++) rc_space_give(&space, &owned[owner]);
    assert_int_equal(space.holes.count, 1);
    assert_int_equal(space.free_bytes, BYTES);
    rc_space_clear(&space);
}

static uint64_t take_whole(rc_space *space, size_t bytes) {
    rc_extent extent = {0};
    assert_ok(rc_space_take_whole(space, bytes, &extent));
    assert_int_equal(extent.bytes, bytes);
    return extent.offset;
}

static void test_a_whole_range_comes_from_the_lowest_hole_that_is_large_enough(void **state) {
    (void)state;
    rc_space space = {0};
    assert_ok(rc_space_add(&space, (rc_extent){0, 50}));
    for (uint64_t offset = 0; offset < 50; offset += 10)
        assert_int_equal(take_whole(&space, 10), offset);
    for (uint64_t offset = 0; offset < 40; offset += 10)
        if (offset != 10) rc_space_give_whole(&space, (rc_extent){offset, 10});
    assert_fails(rc_space_take_whole(&space, 21, &(rc_extent){0}), RECOUP_FULL, "no room");
    assert_int_equal(take_whole(&space, 15), 20);
    assert_int_equal(take_whole(&space, 10), 0);
    assert_int_equal(take_whole(&space, 5), 35);
    assert_int_equal(space.holes.count + space.free_bytes, 0);
    rc_space_clear(&space);
}

static void test_pieces_cover_each_wanted_byte_once(void **state) {
    (void)state;
    enum { UNIT = 8 };
    for (size_t lead_bytes = 0; lead_bytes < UNIT; lead_bytes++)
        for (size_t bytes = 1; bytes < 30; bytes++) {
            size_t done_bytes = 0;
            for (size_t i = 0; i < rc_piece_count(lead_bytes, bytes, UNIT); i++) {
                rc_piece piece = rc_piece_of(lead_bytes, bytes, UNIT, i);
                assert_int_equal(piece.start, done_bytes);
                assert_int_equal(piece.at + piece.skip_bytes, lead_bytes + done_bytes);
                assert_in_range(piece.bytes, 1, UNIT - piece.skip_bytes);
                done_bytes += piece.bytes;
            }
            assert_int_equal(done_bytes, bytes);
        }
}

static void test_ranks_share_the_spare_ram_and_what_is_held_counts(void **state) {
    (void)state;
    state_free_ram("800");
    assert_true(rc_spare_ram_bytes(RC_HOMES_SHARE, 0, 1) == 700);
    assert_true(rc_spare_ram_bytes(RC_HOMES_SHARE, 800, 4) == 150);
    assert_true(rc_spare_ram_bytes(RC_VALUES_SHARE, 800, 1) == 400);
    assert_true(rc_spare_ram_bytes(RC_VALUES_SHARE, 3200, 1) == -200);
    state_free_ram("");
}

/* --- Links ----------------------------------------------------------------------------------- */

static recoup_link observe(rc_gauge *gauge, int count, size_t bytes, double bytes_per_second) {
    for (int i = 0; i < count; i++)
        rc_gauge_observe(gauge, bytes, 1e-4 + ((double)bytes / bytes_per_second),
                         (double)bytes * 1e-10);
    return rc_link_of(gauge, gauge, 0);
}

static void test_the_first_large_transfer_outweighs_the_guess(void **state) {
    (void)state;
    rc_gauge gauge = rc_gauge_guess(4e8, 1e-4, 0);
    recoup_link link = observe(&gauge, 1, 64 * MIB, 2e9);
    assert_float_equal(link.out_bytes_per_second / 2e9, 1, 0.05);
    assert_float_equal(link.compute_seconds_per_byte / 1e-10, 1, 0.05);
}

static void test_tiny_transfers_tell_only_the_latency(void **state) {
    (void)state;
    rc_gauge gauge = rc_gauge_guess(4e8, 5e-4, 0);
    recoup_link before = observe(&gauge, 20, 16 * MIB, 2e9);
    recoup_link after = observe(&gauge, 200, 4 * KIB, 2e9);
    assert_true(after.out_bytes_per_second == before.out_bytes_per_second);
    assert_float_equal(after.latency_seconds / 1e-4, 1, 0.05);
}

static void test_a_link_that_slows_down_is_followed(void **state) {
    (void)state;
    rc_gauge gauge = rc_gauge_guess(4e8, 1e-4, 0);
    (void)observe(&gauge, 500, 4 * MIB, 2e9);
    assert_float_equal(observe(&gauge, 40, 4 * MIB, 1e8).in_bytes_per_second / 1e8, 1, 0.1);
}

static void test_one_stalled_tiny_transfer_does_not_inflate_the_bandwidth(void **state) {
    (void)state;
    rc_gauge gauge = rc_gauge_guess(1e9, 1e-4, 0);
    rc_gauge_observe(&gauge, 4 * KIB, 10, 0);
    assert_true(observe(&gauge, 100, 4 * MIB, 1e9).out_bytes_per_second < 2e9);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_space_hands_out_its_lowest_free_bytes),
        cmocka_unit_test(test_a_whole_range_comes_from_the_lowest_hole_that_is_large_enough),
        cmocka_unit_test(test_pieces_cover_each_wanted_byte_once),
        cmocka_unit_test(test_ranks_share_the_spare_ram_and_what_is_held_counts),
        cmocka_unit_test(test_the_first_large_transfer_outweighs_the_guess),
        cmocka_unit_test(test_tiny_transfers_tell_only_the_latency),
        cmocka_unit_test(test_a_link_that_slows_down_is_followed),
        cmocka_unit_test(test_one_stalled_tiny_transfer_does_not_inflate_the_bandwidth),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
