/* recoup: keep, recompute or offload each value that backward needs, under a memory budget.
 *
 * The *host* is the tensor library that calls this API, such as PyTorch. It tells recoup what each
 * block of its model does, and asks for saved values back. examples/train.c is a complete example;
 * in outline:
 *
 *     recoup_step_begin(client, &start);
 *     for each block:
 *         recoup_tape_begin(client, &entry, &tape);
 *         recoup_tape_source(...)                            for each argument
 *         recoup_tape_before(...); recoup_tape_after(...)    around each operation
 *         recoup_tape_save(...)                              for each value that backward needs
 *         recoup_tape_end(tape, &exit);
 *     in backward, for each ticket:
 *         recoup_ticket_restore(...); recoup_ticket_drop(...);
 *     recoup_step_end(ledger);
 *
 * The first step keeps few values and is measured, and later steps follow a plan. After each step,
 * read recoup_client_stats and recoup_client_notice. A step that is given up needs no clean-up
 * beyond ending its open tape and dropping its tickets.
 *
 * Values. A value is one version of one storage, so views are the host's business. Values and
 * operations are numbered from 0 on each tape. An in-place write is an input with RECOUP_WRITES and
 * an output that `replaces` it. Weights need not be reported, but must not change until their
 * block's backward has replayed what it needs.
 *
 * Threads. One thread at a time may use a ledger and what belongs to it, a tier, or a profile. It
 * need not always be the same thread. Callbacks run on that thread, and must not call back in.
 *
 * Ownership. What a `_new` function makes is the caller's, until the matching `_free`, which
 * accepts NULL. Other pointers must not be NULL, and are not kept after the call, unless a comment
 * says so. After a failure there is nothing to free. Objects can be freed in any order.
 *
 * Compatibility. Zero every struct before filling it in: later releases add fields, with zero as
 * the old behaviour. Compile again for each release. CHANGELOG.md lists any other change. */
#ifndef RECOUP_H
#define RECOUP_H

#include "recoup/plan.h"
#include "recoup/tier.h"

#ifdef __cplusplus
extern "C" {
#endif

/* --- The host -------------------------------------------------------------------------------- */

#define RECOUP_NO_READING INT64_MIN

typedef struct recoup_memory {
    int64_t now_bytes; /* or RECOUP_NO_READING: nothing is then learnt from the step */
    int64_t most_bytes, least_bytes; /* bounds on the peak since the previous reading */
} recoup_memory;

#define RECOUP_RERUN (-2) /* as an operation: the whole block */

typedef struct recoup_replay {
    recoup_id op;
    const recoup_id *inputs, *outputs;
    int32_t input_count, output_count;
    void *const *input_buffers; /* borrowed */
    const bool *expendable;     /* for each input: whether the operation may overwrite it */
    void **output_buffers;      /* to be filled with new references; NULL for an opaque output */
} recoup_replay;

/* A *tensor* is whatever the host passes while recording; recoup only hands it back to `hold`. A
 * *buffer* is a reference that keeps one storage alive. recoup owns each buffer that `hold`,
 * `copy`, `allocate` and `run` return, until it calls `release`. `call` is recoup_entry's `call`. A
 * callback that fails returns NULL or false. */
typedef struct recoup_host {
    void *context;
    void *(*hold)(void *call, void *tensor); /* a new reference to the tensor's storage */
    void *(*copy)(void *call, void *buffer); /* a new storage with the same bytes */
    /* A new storage. If it starts `page_offset` bytes into a page of 4096, the disk fills it
     * without a copy. */
    void *(*allocate)(void *call, size_t bytes, size_t page_offset);
    void *(*address)(void *buffer); /* where its bytes are */
    void (*release)(void *buffer);
    /* Repeats one operation, or with RECOUP_RERUN the whole block, to the same bytes. */
    bool (*run)(void *call, const recoup_replay *replay);
    /* Whether the user's code still holds `value`, apart from `buffer`, which may be NULL. */
    bool (*is_in_use)(void *call, recoup_id value, void *buffer);
    recoup_memory (*read_memory)(void *context);

    /* The rest may be NULL. */

    /* Whether the buffer was written to since it was made or last asked about. Without this, a
     * write to a value after its block has returned goes unseen, and a replay from that value is
     * wrong. */
    bool (*is_changed)(void *buffer);
    void (*forget)(void *call); /* the call's tape is gone */
    /* The CUDA stream that compute is using. A buffer is taken to belong to the stream that was
     * current when it was held or made. That stream waits for any copy before `release` is called,
     * so a stream-ordered allocator can reuse the memory at once. */
    void *(*stream)(void *context);
    void (*waiting)(void *context, bool begins); /* brackets each wait for a tier */
    bool (*agree)(void *call, bool wish);        /* whether any rank wishes to re-run this block */
    /* Asked now and then during a long wait for the disk, between the two calls of `waiting`. If it
     * returns true, that tier's transfers are cancelled: values stay where they are, and a restore
     * gives RECOUP_HOST. */
    bool (*is_interrupted)(void *context);
    /* Whether the callback that has just failed did so for lack of device memory. If so, the host
     * forgets that failure: recoup sheds what it can, and asks for the same again. */
    bool (*ran_out)(void *context);
    /* Asks for a call of recoup_step_make_room before `now_bytes` passes this; INT64_MAX: never. */
    void (*set_alarm)(void *context, int64_t now_bytes);
    /* Called when memory is short: the host must drop what a RECOUP_WAY_KEEP call has saved, and
     * re-run the call in backward. Required if the host sets recoup_entry's `can_checkpoint`. */
    void (*drop_saves)(void *call);
} recoup_host;

/* --- Ledgers, clients and steps -------------------------------------------------------------- */

/* One device's memory, shared by all models on it. */
typedef struct recoup_ledger recoup_ledger;

typedef struct recoup_device {
    int ordinal;  /* RECOUP_CPU, or a CUDA device */
    bool untimed; /* compute all times from the rates below, as for a simulated device */
    double flops_per_second, bytes_per_second; /* until operations have been timed */
    int64_t record_bytes; /* device memory that the host spends on each operation and ticket */
} recoup_device;

/* Copies both structs. The host's `context` must outlive the ledger's last client and ticket. */
RECOUP_API recoup_status recoup_ledger_new(const recoup_host *host, const recoup_device *device,
                                           recoup_ledger **ledger);
/* The ledger lives on while it has clients. */
RECOUP_API void recoup_ledger_free(recoup_ledger *ledger);

typedef enum recoup_budget_kind {
    RECOUP_BUDGET_MIN,
    RECOUP_BUDGET_EXTRA, /* `bytes` above the step's start */
    RECOUP_BUDGET_TOTAL, /* `bytes` in all */
    RECOUP_BUDGET_AUTO,  /* whatever is free */
} recoup_budget_kind;

typedef struct recoup_budget {
    recoup_budget_kind kind;
    int64_t bytes;
} recoup_budget;

/* One model's settings on a ledger. */
typedef struct recoup_client recoup_client;

typedef struct recoup_settings {
    recoup_policy policy;
    recoup_budget budget;
    int32_t block_count;
    recoup_tier *tiers[RECOUP_MAX_TIERS]; /* in order of preference, up to the first NULL */
} recoup_settings;

/* The client takes its own references to the ledger and the tiers. */
RECOUP_API recoup_status recoup_client_new(recoup_ledger *ledger, const recoup_settings *settings,
                                           recoup_client **client);
/* The client's tickets stay valid. */
RECOUP_API void recoup_client_free(recoup_client *client);
RECOUP_API recoup_status recoup_client_set_budget(recoup_client *client, recoup_budget budget);

/* Appends a block. Allowed in mid-step, for a block that the host has only just found. */
RECOUP_API recoup_status recoup_client_add_block(recoup_client *client);

/* Whether a stated budget has been found to be enough, so that no later step will be refused. */
RECOUP_API bool recoup_client_budget_is_met(const recoup_client *client);

typedef struct recoup_start {
    int64_t held_bytes;    /* all that the process has on the device now */
    int64_t free_bytes;    /* how much more the process could allocate */
    int64_t reserve_bytes; /* room for later allocations, such as optimizer state */
    double margin;         /* the share of the rest that plans leave unused */
    bool accumulating;     /* the model's gradients exist already */
    int64_t input_bytes;   /* of the model's inputs, to tell if a step is smaller than the last */
    /* What the training loop may have allocated just before the step, such as inputs and targets.
     * It is taken off a RECOUP_BUDGET_EXTRA budget, up to 4% of that budget. */
    int64_t callers_bytes;
    /* If not 0, plans add at most this much to the step's start. It is advice, and no reason to
     * refuse or warn: a step that needs more runs at its floor. */
    int64_t cap_bytes;
} recoup_start;

/* The bytes above the step's start that a plan may use: 0 for the floor, else at least 1. */
RECOUP_API int64_t recoup_budget_limit_bytes(recoup_budget budget, const recoup_start *start);

/* The inverse: the smallest budget of `kind` that allows a peak of `peak_bytes`. */
RECOUP_API int64_t recoup_budget_floor_bytes(recoup_budget_kind kind, const recoup_start *start,
                                             int64_t peak_bytes);

/* Advice for filling in a recoup_start. */
typedef struct recoup_margins {
    double extra, total_on_cpu; /* `margin`, for RECOUP_BUDGET_EXTRA and the others */
    int callers_inputs;         /* `callers_bytes`, in units of `input_bytes` */
    int optimizer_states; /* `reserve_bytes` before the first update, in units of the gradients */
} recoup_margins;

RECOUP_API recoup_margins recoup_default_margins(void);

/* Begins a step, or joins the one that another client began. Returns RECOUP_OVER_BUDGET, with
 * nothing begun, while a budget that has never been met is below the last step's floor. After such
 * a refusal, or a new budget, a step with smaller inputs is tried, and the budget is then judged by
 * that smaller step. */
RECOUP_API recoup_status recoup_step_begin(recoup_client *client, const recoup_start *start);

/* Whether the client is part of a step whose backward has not begun. */
RECOUP_API bool recoup_step_has(const recoup_client *client);

/* Whether any step has begun, and has not ended. */
RECOUP_API bool recoup_step_is_open(const recoup_ledger *ledger);

/* Whether the open step will get no further backward, as when its first tickets are gone. The host
 * should then begin a new step. */
RECOUP_API bool recoup_step_is_stale(const recoup_ledger *ledger);

/* Optional: call it when the model's forward has returned. Frees the spare copies that were kept in
 * case forward wrote to a block's argument or result. */
RECOUP_API recoup_status recoup_step_forward_done(recoup_ledger *ledger);

/* Optional, at any time in a step, also in the middle of an operation: the user's code is about to
 * allocate `bytes`, or 0 if that is not known. Sheds what the budget then has no room for. Without
 * this call, recoup leaves room outside the blocks only for what earlier steps allocated there.
 * Returns whether it is worth calling again in this step. */
RECOUP_API bool recoup_step_make_room(recoup_ledger *ledger, int64_t bytes);

/* Whether the step follows a measured plan that leaves much of its room free. The host may then
 * skip recoup_step_make_room in calls without a tape, and from the end of the loss on. */
RECOUP_API bool recoup_step_has_ample_room(const recoup_ledger *ledger);

/* For a host whose allocation has failed, also in the middle of an operation: frees some of what
 * the step's tapes keep, and returns whether anything was freed. Retry the allocation for as long
 * as it returns true. */
RECOUP_API bool recoup_step_shed(recoup_ledger *ledger);

/* Call it when backward has finished. Does nothing outside a step. */
RECOUP_API recoup_status recoup_step_end(recoup_ledger *ledger);

typedef struct recoup_stats {
    uint64_t steps;             /* finished so far; while it is 0 the rest means nothing */
    uint64_t steps_over_budget; /* how many of them peaked above the budget */
    int64_t peak_bytes, predicted_peak_bytes; /* above the step's start */
    recoup_bytes bytes;
    double step_seconds, replay_seconds, stall_seconds, plan_seconds, replay_flops;
    int32_t rerun_calls;
    const recoup_bytes *blocks; /* one for each block; valid until the client grows or is freed */
} recoup_stats;

RECOUP_API recoup_stats recoup_client_stats(const recoup_client *client);

/* The latest finished step, of all clients together. `blocks` is NULL. */
RECOUP_API recoup_stats recoup_ledger_stats(const recoup_ledger *ledger);

/* Why a budget could not be met. Floors are in the budget's own terms. */
typedef struct recoup_shortfall {
    int64_t budget_bytes, floor_bytes;
    int64_t held_bytes;            /* the part of the floor that is there before the step */
    int64_t offloaded_floor_bytes; /* with a tier that has room for everything */
    int64_t peak_bytes;            /* of a step that exceeded the budget; 0 in a refusal */
    int32_t block;                 /* where the peak is, or RECOUP_NONE */
    bool in_backward;
} recoup_shortfall;

/* The details of the latest RECOUP_OVER_BUDGET or RECOUP_NOTICE_OVER_BUDGET. */
RECOUP_API recoup_shortfall recoup_client_shortfall(const recoup_client *client);

typedef enum recoup_notice {
    RECOUP_NOTICE_NONE,
    RECOUP_NOTICE_OVER_BUDGET, /* a step has exceeded the budget, by more than any before */
    RECOUP_NOTICE_TIER_FAILED, /* values stayed on the device; recoup_last_error() says why */
} recoup_notice;

/* Takes the next thing that the user should be told. A tier's failure is reported only once. */
RECOUP_API recoup_notice recoup_client_notice(recoup_client *client);

/* A copy of the profile of the client's latest step, for the caller to free. RECOUP_INVALID before
 * there is one. */
RECOUP_API recoup_status recoup_client_profile(const recoup_client *client,
                                               recoup_profile **profile);

/* Whether a call in a profile from recoup_client_profile belongs to `client`. Several clients can
 * share a step. */
RECOUP_API bool recoup_profile_call_is_of(const recoup_profile *profile, size_t call,
                                          const recoup_client *client);

/* The recoup_exit `structure` of the calls that made a graph in such a profile. */
RECOUP_API uint64_t recoup_profile_structure(const recoup_profile *profile, size_t graph);

/* --- Tapes and tickets ----------------------------------------------------------------------- */

/* One call of a block. It lives until it has ended and its last ticket is dropped. */
typedef struct recoup_tape recoup_tape;

/* Where the GPU waits for the CPU, recording a call can take longer than running it twice. Plans
 * then let calls run without a tape. The host reports only such a call's arguments, and holds them
 * by recoup_tape_keep so that they can be offloaded. When the call's backward begins, the host
 * restores one argument, which tells recoup where backward is. */
typedef enum recoup_way {
    RECOUP_WAY_TAPE,
    RECOUP_WAY_KEEP,       /* the host holds all that the call saves */
    RECOUP_WAY_CHECKPOINT, /* the host holds no saved value, and re-runs the call itself */
} recoup_way;

#define RECOUP_MAX_SIZES 12

typedef struct recoup_entry {
    void *call;           /* for the callbacks; must stay valid while the tape lives */
    int32_t block, index; /* as in recoup_call */
    uint64_t key;         /* equal for calls that are likely to do the same on the same shapes */
    bool compiled;
    bool can_checkpoint;    /* plans may run this block's calls without a tape */
    recoup_way boldest_way; /* a call planned for a higher recoup_way gets a tape instead */
    /* `kind` is `key` without the shapes, or 0. `sizes` are the arguments' sizes, in any unit.
     * Where measuring would keep the GPU waiting, a step borrows the plan of a step of the same
     * kind and no smaller sizes. */
    uint64_t kind;
    int64_t sizes[RECOUP_MAX_SIZES];
} recoup_entry;

/* Returns RECOUP_INVALID unless recoup_step_has(client). */
RECOUP_API recoup_status recoup_tape_begin(recoup_client *client, const recoup_entry *entry,
                                           recoup_tape **tape);

/* The way that the plan wants, even if that is beyond the entry's `boldest_way`. */
RECOUP_API recoup_way recoup_tape_planned_way(const recoup_tape *tape);

/* Whether the host must report operations. If not, no operation will be replayed, and the host
 * reports only sources, saves, and writes to values that the tape knows. A value that is new to the
 * tape is a source when it is saved. */
RECOUP_API bool recoup_tape_wants_operations(const recoup_tape *tape);

/* Whether this call may end up being re-run as a whole. */
RECOUP_API bool recoup_tape_may_rerun(const recoup_tape *tape);

/* Whether a re-run is planned for this call, as things stand. If the call then ends without
 * RECOUP_RERUNNABLE, all that it saved is held. Where ranks have agreed on a re-run, the host must
 * check that every rank cancels it. */
RECOUP_API bool recoup_tape_expects_rerun(const recoup_tape *tape);

/* A value that no reported operation made. `flags`: RECOUP_ARGUMENT (report all arguments first)
 * and RECOUP_SHARED. A value of 0 bytes is kept whenever it is needed. */
RECOUP_API recoup_status recoup_tape_source(recoup_tape *tape, void *tensor, int64_t bytes,
                                            uint32_t flags, recoup_id *value);

typedef enum recoup_access {
    RECOUP_READS,
    RECOUP_WRITES, /* is about to write */
    RECOUP_WROTE,  /* has written already, so it is too late to copy the value */
} recoup_access;

typedef struct recoup_input {
    recoup_id value; /* each at most once */
    void *tensor;
    recoup_access access;
    bool needs_grad;
} recoup_input;

typedef struct recoup_output {
    void *tensor;
    int64_t bytes;
    recoup_id replaces; /* the input that was written, or RECOUP_NONE (which is not 0) */
    bool opaque;        /* a replay would not give these bytes */
    recoup_id value;    /* set by recoup_tape_after */
    bool reusable;      /* a re-run can take it and skip the operation: see RECOUP_REUSABLE */
} recoup_output;

/* Announces an operation, before it runs; `name` identifies its operator. `*replayable` says
 * whether the host can run it again, and is cleared if recoup will never ask. Sets `*op`. */
RECOUP_API recoup_status recoup_tape_before(recoup_tape *tape, uint64_t name, recoup_op_kind kind,
                                            const recoup_input *inputs, size_t input_count,
                                            bool *replayable, recoup_id *op);

/* Reports the operation's outputs: one for each new storage, and one for each input that it wrote
 * to. */
RECOUP_API recoup_status recoup_tape_after(recoup_tape *tape, double flops, recoup_output *outputs,
                                           size_t output_count);

/* What the host allocates from here to the next operation is overhead, and is not measured as the
 * block's memory. */
RECOUP_API void recoup_tape_step_aside(recoup_tape *tape);

/* Backward will want `value`. The ticket follows later versions of the same storage. */
RECOUP_API recoup_status recoup_tape_save(recoup_tape *tape, recoup_id value, void *tensor,
                                          recoup_id *ticket);

/* Like recoup_tape_save, but for the host's own use. The user's code may still write to the value
 * after the call. */
RECOUP_API recoup_status recoup_tape_keep(recoup_tape *tape, recoup_id value, void *tensor,
                                          recoup_id *ticket);

typedef struct recoup_exit {
    const recoup_id *results; /* the values that the block returns */
    size_t result_count;
    uint32_t flags;  /* RECOUP_RERUNNABLE, RECOUP_COMMUNICATES */
    bool failed;     /* the block did not finish */
    int32_t witness; /* differs when the block did something else, even with no operation seen */
    int64_t saved_bytes;  /* any measure of what the call saved; used to detect growth */
    uint64_t structure;   /* output: equal for calls that did the same, whatever their sizes */
    bool rerun;           /* output: backward will re-run the block */
    bool can_rerun_later; /* the host will keep what a re-run needs, if `may_rerun` asks it to */
    bool may_rerun;       /* output: backward will re-run it, or may if memory runs short */
} recoup_exit;

/* Call it even if the block failed. It ends the call, whatever it returns. From here on only
 * tickets keep the tape alive. */
RECOUP_API recoup_status recoup_tape_end(recoup_tape *tape, recoup_exit *exit);

/* Brings the value back. `*buffer` is borrowed until the next call into the ledger. `retain` says
 * that the tape's tickets will outlive this backward pass. */
RECOUP_API recoup_status recoup_ticket_restore(recoup_tape *tape, recoup_id ticket, bool retain,
                                               void **buffer);

/* Whether the value that `ticket` has just restored will be read again, other than for the tickets
 * from `first` to `last`, which are used together. A backward that may overwrite what it saved must
 * then be given a copy. */
RECOUP_API bool recoup_ticket_is_read_later(recoup_tape *tape, recoup_id ticket, recoup_id first,
                                            recoup_id last);

RECOUP_API void recoup_ticket_drop(recoup_tape *tape, recoup_id ticket);

/* For a pass that retains the graph, and has finished with the tickets from `first` on. What was
 * brought back for them is freed, as if they had been dropped, but they stay valid. */
RECOUP_API void recoup_tape_put_back(recoup_tape *tape, recoup_id first);

/* For the statistics: in backward, the host has re-run the block by itself, to make `bytes`. */
RECOUP_API void recoup_tape_note_rerun(recoup_tape *tape, int64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
