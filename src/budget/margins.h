/* The margins of the budget, with their reasons. Those of a GPU were tuned against PyTorch's
 * caching allocator, so run `make bench-simulated` after changing one. */
#ifndef RC_MARGINS_H
#define RC_MARGINS_H

#include <stdint.h>

/* --- From a budget to a limit (limit.c) --- */

/* Plans leave this share unused: allocators round sizes up, and steps differ a little. */
#define RC_USUAL_MARGIN 0.02
/* A total budget on the CPU also covers the heap's gaps and Python's objects. */
#define RC_RESIDENT_MARGIN 0.05
/* A floor that is reported should also work in another run, which measures a little differently. */
#define RC_FLOOR_SLACK 1.01
/* Tensors that the caller made just before a step count against a "+" budget (RECOUP_BUDGET_EXTRA),
 * up to this share of it. */
#define RC_MOST_CALLERS_SHARE 0.04
/* The caller is assumed to have made this many input-sized tensors just before a step: the inputs,
 * their noise and a target. */
enum { RC_CALLERS_INPUTS = 3 };
/* Adam's two moments come with the first update. */
enum { RC_OPTIMIZER_STATES = 2 };

/* --- Within a step (step/, history/) --- */

/* The share of the limit left unused when a step's sizes are scaled from another step's, since not
 * all memory grows with the shape. */
#define RC_ESTIMATE_MARGIN 0.03
/* Sizes that are scaled up from a smaller step are also multiplied by this. */
#define RC_GROWTH_CAUTION 1.03
/* Without a plan, a step's need is projected from one block, and multiplied by this. */
#define RC_PROJECTION_CAUTION 1.5
/* A block whose backward has never been seen is given this many times the room that is modelled. */
#define RC_UNSEEN_BACKWARD_CAUTION 2.0
/* When memory rises between blocks as never before, room is made for this many times that rise:
 * the backward of a loss needs more than its forward has saved. */
enum { RC_NEW_RISE_CAUTION = 2 };
/* A step may differ by this share from the step that its plan was made from, and still follow the
 * plan. */
#define RC_PLAN_TOLERANCE 0.01
/* The share of a limit that may be kept with no way to shed it. RC_USUAL_MARGIN covers that. */
#define RC_MOST_UNSHEDDABLE_SHARE 0.02
/* The user is warned again when a step's excess over the budget has grown by this share of it. */
#define RC_WORSE_SHARE 0.02
/* A failed allocation does not say how much is missing, so each try sheds an eighth of what is
 * kept. There are enough tries to shed everything but what the previous try has made. */
enum { RC_SHARES_TO_SHED = 8, RC_MOST_TRIES = 8 * RC_SHARES_TO_SHED };

/* --- What a GPU has free (counters.c) --- */

/* CUDA does not say who holds what lies outside PyTorch's allocator. Up to this much is taken to be
 * this process's context, kernels and NCCL buffers, and the rest to be other processes'. */
#define RC_MOST_CONTEXT_BYTES (INT64_C(3) << 30)
/* An integrated GPU leaves this share of the RAM to the CPU, or processes would swap or be
 * killed. */
#define RC_HOSTS_SHARE 0.125
/* The share of Windows' grant that is used. Users report spilling a little below the grant. */
#define RC_SAFE_GRANT_SHARE (31.0 / 32)

/* --- From step to step on a GPU (controller.c) --- */

/* A plan goes this share of the way from the highest peak so far to the ceiling. With a half, the
 * plan still fits if fragmentation takes as much again as the plan adds. */
#define RC_FIRST_CLIMB 0.25
#define RC_LATER_CLIMB 0.5
/* The ceiling leaves this share of the room for what grows outside the allocator. */
#define RC_SPARE_SHARE 0.03
/* The leanest plan is slower than full checkpointing, so even on a full card the ceiling lies this
 * share of the way from the leanest plan's peak to all that is usable. */
#define RC_SURE_SHARE (1.0 / 3)
/* A step that peaks above this many times its cap is taken to have been as lean as it can be. */
#define RC_OVERRUN 1.05
/* NCCL, cuBLAS and kernels that load late allocate straight from the driver, and fail if PyTorch's
 * cache has taken all memory. This share of the card is left to them between steps. */
#define RC_DRIVERS_SHARE 0.02
/* Emptying the cache waits for the device, which is not worthwhile for fewer idle bytes. */
#define RC_STALE_CACHE_BYTES (INT64_C(1) << 30)
/* cudaMallocAsync counts no failures. A step that breaks off after reserving this share of what it
 * could have is taken to have run out of memory. */
#define RC_FULL_SHARE 0.9
/* Each time weights are sent home because a step ran out of memory, the room for weights and values
 * is multiplied by this. */
#define RC_SHARE_AFTER_FAILURE 0.9
/* After so many steps without trouble, the limit on caps is multiplied by RC_RECOVERY, and the
 * ceiling gets back RC_RETAKEN_SHARE of the highest peak. */
enum { RC_CALM_STEPS = 100 };
#define RC_RECOVERY 1.1
#define RC_RETAKEN_SHARE 0.25

/* --- Weights (staying.c, step/weights.c, and the Python package) --- */

/* The room has to change by this share, and by a block, before weights are planned again. */
#define RC_ROOM_TOLERANCE 0.02
/* Inputs that are this much larger than any before make a larger step. */
#define RC_GROWTH_TOLERANCE 1.02
/* Moving weights takes time, and timings jitter, so a new choice must gain this share of a step. */
#define RC_LEAST_GAIN 0.005
/* Weights move between RAM and a drive only if RAM's share of them changes by more than this. */
#define RC_RAM_SHARE_TOLERANCE 0.03
/* A model, or an optimizer's update, fits if it takes at most this share of the free memory. */
#define RC_FITTING_SHARE 0.95
/* What training can take for each trained byte, with fp32 copies, two moments and a temporary. */
#define RC_MOST_BYTES_PER_TRAINED_BYTE 12
/* Less than this share of what is held is worth neither moving nor naming in an error. */
#define RC_NOTABLE_SHARE 0.03

#endif
