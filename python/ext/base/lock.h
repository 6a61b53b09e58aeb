/* The lock that guards a ledger, and the work and errors that wait for it. */
#ifndef RECOUP_LOCK_H
#define RECOUP_LOCK_H

#include "ext/base/binding.h"
#include "os/os.h"

/* Work for a destructor that ran while the ledger was in use. */
typedef struct chore {
    void (*run)(void *object, recoup_id id);
    void *object;
    recoup_id id;
} chore;

typedef struct pending_error {
    PyObject *type, *error, *traceback;
} pending_error;

typedef struct Ledger {
    PyObject_HEAD recoup_ledger *ledger;
    PyObject *nothing;              /* an empty tensor on the device */
    PyObject *read_memory, *stream; /* may be None */
    long ordinal;                   /* as Tensor.get_device() gives it */
    bool is_cpu;
    rc_mutex lock;       /* not a PyThread lock, which reads the clock each time */
    unsigned long owner; /* a thread, or 0 */
    int nested_entries;  /* by the owner, from user code that a re-run calls */
    pending_error reading_error;
    PyThreadState *waiting;
    RC_LIST(chore) chores;
    PyObject *error_type, *error, *error_traceback; /* from a callback */
    /* The copies of saved tensors given to the latest autograd node, by storage; or NULL. */
    PyObject *copies;
    const void *copies_call;
    long long copies_node;
} Ledger;

typedef struct Client {
    PyObject_HEAD Ledger *ledger;
    recoup_client *client; /* NULL once it is closed */
    int32_t block_count;
} Client;

/* These bracket clean-up code that may run while an exception is set. An error raised between them
 * is dropped, except that Ctrl-C is delivered again. */
pending_error error_set_aside(void);
void error_take_back(pending_error pending);

/* Callbacks release the GIL, so every call into the library is bracketed by these two.
 * Both return -1 with an exception set; leaving does so for any status but RECOUP_OK. */
int ledger_enter(Ledger *ledger);
int ledger_leave(Ledger *ledger, recoup_status status);

/* Enters only if the ledger is free, and returns whether it was. Raises nothing. */
bool ledger_try_enter(Ledger *ledger);

/* For calls that touch no tape, and so may also be made from a hook during a re-run. */
int ledger_enter_nested(Ledger *ledger);

/* If the current exception is OutOfMemoryError, sheds values. If any were shed, clears the
 * exception and returns true. False inside a replay, where the engine does the shedding. */
bool ledger_sheds_for_retry(Ledger *ledger);

/* Runs the chore now if the ledger is free, or else as soon as it is. Raises nothing. */
void ledger_do(Ledger *ledger, chore work);

/* Sets the current exception aside until the library returns. */
void ledger_stash_error(Ledger *ledger);

/* Enters the client's ledger. Raises if the client has been closed. */
int client_enter(Client *self);
int client_enter_nested(Client *self);

#endif
