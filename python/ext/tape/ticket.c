/* The saved-tensor hooks: autograd holds a Ticket in place of each tensor. */
#include "ext/base/dense.h"
#include "ext/base/keys.h"
#include "ext/tape/call.h"
#include "ext/tape/outside.h"

typedef struct Ticket {
    PyObject_HEAD Call *call;
    struct Ticket *previous, *next; /* in the call's list, newest first */
    int32_t leaf;                   /* its place among what the block saves */
    long long node;                 /* equal for what one node of the graph saves */
    int32_t storage;
    /* The saved tensor comes from one of these three. If none is set, `fall_back` must re-run the
     * block first. */
    recoup_id id;
    weight *weight;
    PyObject *tensor;
    geometry view;
    bool is_parameter; /* the Parameter itself was saved, and not a view of it */
    /* The tensor's class and Python attributes, which an autograd.Function expects back. Both are
     * NULL for a plain tensor without attributes. */
    PyObject *type, *attributes;
    /* Saved-tensor hooks switch off autograd's check for in-place writes, so recoup checks this
     * alias. It shares the version counter, and holds no memory beyond what the tape holds
     * anyway. */
    PyObject *version_alias;
    long long version;
    bool is_original; /* `tensor` is what forward saved, and has the version counter itself */
} Ticket;

static Ticket *ticket_new(Call *call, int32_t leaf) {
    Ticket *ticket = (Ticket *)PyType_GenericAlloc(binding.Ticket, 0);
    if (!ticket) return NULL;
    ticket->call = (Call *)Py_NewRef((PyObject *)call);
    ticket->id = RECOUP_NONE;
    ticket->leaf = leaf;
    if (leaf == RECOUP_NONE) return ticket;
    ticket->next = call->tickets;
    if (call->tickets) call->tickets->previous = ticket;
    call->tickets = ticket;
    return ticket;
}

static int note_type(Ticket *ticket, PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    PyObject *attributes = PyObject_GenericGetDict(tensor, NULL);
    if (!attributes) return -1;
    if (PyDict_Size(attributes) || (type != TORCH(Tensor) && type != TORCH(Parameter))) {
        ticket->type = Py_NewRef(type);
        ticket->attributes = Py_NewRef(attributes);
    }
    Py_DECREF(attributes);
    return 0;
}

static int note_for_rerun(Call *call, const operand *found, int32_t leaf) {
    if (!RC_RESERVE(call->saves, call->saves.count + 1)) {
        PyErr_NoMemory();
        return -1;
    }
    call->saves.at[call->saves.count++] =
        (saved_info){geometry_share(&found->view), found->storage, leaf};
    if (!call->notes_saved) return 0;
    PyObject *number = PyLong_FromLong(leaf);
    int status = number ? take_nothing(METHOD(call, note_saved, number, found->tensor)) : -1;
    Py_XDECREF(number);
    return status;
}

/* A replay has to give the bytes that are saved now, whatever wrote them. */
static int demand_match(Call *call, const operand *found) {
    const value_info *value = &call->values.at[found->value];
    if (!call->checks_saves || value->is_opaque || value->is_incomplete) return 0;
    PyObject *checksum = checksum_of_range(call, found->tensor, WHOLE_STORAGE);
    if (!checksum) return -1;
    Py_XDECREF(value->checksum);
    call->values.at[found->value].checksum = checksum;
    call->values.at[found->value].must_match = true;
    return 0;
}

static int save(Call *call, Ticket *ticket, operand *found) {
    if (operand_resolve(call, found, false) < 0 || demand_match(call, found) < 0) return -1;
    ticket->storage = found->storage;
    call->storages.at[found->storage].is_saved = true;
    ticket->version = tensor_version(found->tensor);
    found->version_alias = &ticket->version_alias;
    if (call->may_rerun && note_for_rerun(call, found, ticket->leaf) < 0) return -1;
    recoup_id id = RECOUP_NONE;
    if (ledger_enter(call->ledger) < 0 ||
        ledger_leave(call->ledger, recoup_tape_save(call->tape, found->value, found, &id)) < 0)
        return -1;
    ticket->id = id;
    call->values.at[found->value].is_read = true;
    if (ticket->version_alias) return 0;
    if (!(ticket->version_alias = call_alias(found->tensor))) return -1;
    empty_out(call->ledger, ticket->version_alias);
    return 0;
}

static int fill(Call *call, Ticket *ticket, operand *found) {
    ticket->view = geometry_share(&found->view);
    ticket->node = take_integer(PyObject_CallNoArgs(TORCH(node_number)));
    if (ticket->node < 0 || note_type(ticket, found->tensor) < 0) return -1;
    if (call->held_arguments && call->storages.at[found->storage].is_cache) call_give_up_tape(call);
    /* Hold the tensor for now, since the block may run a backward before it returns. */
    if (call->falls_back) return (ticket->tensor = call_alias(found->tensor)) ? 0 : -1;
    if (!found->weight) return save(call, ticket, found);
    ticket->weight = weight_share(found->weight);
    ticket->is_parameter = found->tensor == found->weight->parameter;
    return weight_note_saved(call, found->weight);
}

/* For a tensor that no tape can hold or make again, such as a sparse one. */
static PyObject *pack_unreadable(Call *call, PyObject *tensor, int32_t leaf) {
    bool may_fall_back = call->is_recording && call->held_arguments;
    PyObject *alias = may_fall_back ? METHOD(call, alias_for_rerun, tensor) : Py_NewRef(Py_None);
    if (!alias) return NULL;
    Ticket *ticket = alias == Py_None ? NULL : ticket_new(call, leaf);
    if (!ticket) {
        Py_DECREF(alias);
        return PyErr_Occurred() ? NULL : METHOD(call, pack_other, tensor);
    }
    ticket->tensor = alias;
    call_give_up_tape(call);
    return (PyObject *)ticket;
}

static int requires_grad(PyObject *tensor) {
    return take_truth(PyObject_GetAttr(tensor, NAME(requires_grad)));
}

/* Avoids a reference cycle: a saved output's grad_fn holds the ticket, which holds the output. */
static PyObject *without_history(PyObject *tensor) {
    int has_history = requires_grad(tensor);
    if (has_history < 0) return NULL;
    return has_history ? call_alias(tensor) : Py_NewRef(tensor);
}

/* For a call without a tape: holds the tensor as plain training does. */
static PyObject *pack_plainly(Call *call, PyObject *tensor, int32_t leaf) {
    Ticket *ticket = ticket_new(call, leaf);
    if (!ticket) return NULL;
    ticket->is_original = true;
    ticket->version = tensor_version(tensor);
    if (note_type(ticket, tensor) < 0 || !(ticket->tensor = without_history(tensor)))
        Py_CLEAR(ticket);
    return (PyObject *)ticket;
}

/* Notes the last two saved activations, which are used to check a call without a tape. */
static int note_dense_save(Call *call, PyObject *tensor, int32_t leaf) {
    call->saved_bytes += storage_size(tensor);
    int has_history = call->finds_last_saves ? requires_grad(tensor) : 0;
    if (has_history > 0) {
        call->previous_save = call->last_save;
        call->last_save = leaf;
    }
    if (leaf != call->checked_save && leaf != call->other_checked_save) return has_history;
    PyObject *place = has_history < 0 ? NULL : PyLong_FromLong(leaf);
    int status = place ? take_nothing(METHOD(call, note_checked, place, tensor)) : -1;
    Py_XDECREF(place);
    return status;
}

static PyObject *pack(Call *call, PyObject *tensor) {
    int is_plain = tensor_is_plain(tensor);
    if (is_plain <= 0) return is_plain < 0 ? NULL : METHOD(call, pack_other, tensor);
    int32_t leaf = call->leaf_count++;
    if (call->is_recording && is_dense(tensor)) {
        if (note_dense_save(call, tensor, leaf) < 0) return NULL;
        if (call->way != RECOUP_WAY_TAPE) return pack_plainly(call, tensor, leaf);
    }
    operand found;
    int read = call->is_recording ? operand_read(call, tensor, &found) : 0;
    if (read <= 0) return read < 0 ? NULL : pack_unreadable(call, tensor, leaf);
    Ticket *ticket = ticket_new(call, leaf);
    if (ticket && fill(call, ticket, &found) < 0) Py_CLEAR(ticket);
    operand_clear(&found);
    return (PyObject *)ticket;
}

PyObject *call_pack(PyObject *self, PyObject *tensor) {
    Call *call = (Call *)self;
    bool keys = keys_switch(false);
    call->aside++;
    PyObject *packed = pack(call, tensor);
    call->aside--;
    keys_switch(keys);
    return packed;
}

PyObject *call_keep(PyObject *self, PyObject *tensor) {
    Call *call = (Call *)self;
    operand found;
    int read = call->is_recording ? operand_read(call, tensor, &found) : 0;
    if (read <= 0) return read < 0 ? NULL : Py_NewRef(Py_None);
    Ticket *ticket = found.weight ? NULL : ticket_new(call, RECOUP_NONE);
    if (ticket) {
        ticket->view = geometry_share(&found.view);
        if (operand_resolve(call, &found, false) < 0 || ledger_enter(call->ledger) < 0 ||
            ledger_leave(call->ledger,
                         recoup_tape_keep(call->tape, found.value, &found, &ticket->id)) < 0)
            Py_CLEAR(ticket);
    }
    operand_clear(&found);
    return ticket || PyErr_Occurred() ? (PyObject *)ticket : Py_NewRef(Py_None);
}

static void drop(void *object, recoup_id id) {
    Call *call = object;
    call->aside++;
    recoup_ticket_drop(call->tape, id);
    call->aside--;
    Py_DECREF((PyObject *)call);
}

static bool has_latest_copies(const Ticket *ticket) {
    const Ledger *ledger = ticket->call->ledger;
    return ledger->copies_call == ticket->call && ledger->copies_node == ticket->node;
}

/* Releases the value, weight or tensor that the ticket holds. */
static void empty(Ticket *ticket) {
    recoup_id id = ticket->id;
    ticket->id = RECOUP_NONE;
    if (id != RECOUP_NONE && has_latest_copies(ticket)) Py_CLEAR(ticket->call->ledger->copies);
    Py_CLEAR(ticket->version_alias);
    Py_CLEAR(ticket->tensor);
    ticket->is_original = false;
    weight_release(ticket->weight);
    ticket->weight = NULL;
    if (id != RECOUP_NONE)
        ledger_do(ticket->call->ledger, (chore){drop, Py_NewRef((PyObject *)ticket->call), id});
}

/* With `leaves`, each ticket takes its tensor from that list. Freeing memory can run any Python,
 * which may drop tickets, so each ticket is held while it is visited. */
static int empty_all(Call *call, PyObject *leaves) {
    int status = 0;
    for (Ticket *ticket = (Ticket *)Py_XNewRef((PyObject *)call->tickets); ticket;) {
        empty(ticket);
        if (leaves && status == 0 && !(ticket->tensor = PySequence_GetItem(leaves, ticket->leaf)))
            status = -1;
        Ticket *next = (Ticket *)Py_XNewRef((PyObject *)ticket->next);
        Py_DECREF((PyObject *)ticket);
        ticket = next;
    }
    return status;
}

PyObject *call_serve_from(PyObject *self, PyObject *leaves) {
    for (Ticket *ticket = ((Call *)self)->tickets; ticket; ticket = ticket->next)
        if (!ticket->tensor && !(ticket->tensor = PySequence_GetItem(leaves, ticket->leaf)))
            return NULL;
    Py_RETURN_NONE;
}

PyObject *call_saves_storage_of(PyObject *self, PyObject *tensor) {
    if (!is_dense(tensor)) Py_RETURN_FALSE;
    for (const Ticket *ticket = ((Call *)self)->tickets; ticket; ticket = ticket->next)
        if (ticket->is_original && dense_storage_id(ticket->tensor) == dense_storage_id(tensor))
            Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}

void call_settle_tickets(Call *call) {
    if (call->falls_back) (void)empty_all(call, NULL);
    if (!call->tickets) Py_CLEAR(call->held_arguments);
}

/* The id of the furthest ticket of the same node, in one direction. Weights have none. */
static recoup_id furthest_sibling(const Ticket *ticket, bool is_later) {
    recoup_id id = ticket->id;
    for (const Ticket *at = ticket; at; at = is_later ? at->previous : at->next) {
        if (at->id == RECOUP_NONE) continue;
        if (at->node != ticket->node) break;
        id = at->id;
    }
    return id;
}

/* An autograd.Function's backward may overwrite what it saved, even through a raw pointer. So it
 * gets a copy of any value that is read again later. Its tickets share one copy of a storage, as
 * they shared the storage. Returns a borrowed reference, or NULL with or without an error. */
static PyObject *copy_for_node(const Ticket *ticket, const buffer *found) {
    Ledger *ledger = ticket->call->ledger;
    if (!has_latest_copies(ticket)) Py_CLEAR(ledger->copies);
    bool is_read_later =
        recoup_ticket_is_read_later(ticket->call->tape, ticket->id, furthest_sibling(ticket, false),
                                    furthest_sibling(ticket, true));
    if (!ledger->copies && !is_read_later) return NULL;
    PyObject *key = PyLong_FromLong(ticket->storage);
    PyObject *copy = key && ledger->copies ? PyDict_GetItem(ledger->copies, key) : NULL;
    if (key && !copy && is_read_later &&
        take_truth(PyObject_CallNoArgs(TORCH(is_in_custom_backward))) > 0) {
        copy = CALL(TORCH(copy_storage), found->tensor);
        if (copy && !ledger->copies) ledger->copies = PyDict_New();
        ledger->copies_call = ticket->call;
        ledger->copies_node = ticket->node;
        bool is_filed = copy && ledger->copies && PyDict_SetItem(ledger->copies, key, copy) == 0;
        Py_XDECREF(copy);
        if (!is_filed) copy = NULL;
    }
    Py_XDECREF(key);
    return copy;
}

static PyObject *hand_out(const Ticket *ticket, const buffer *found) {
    const geometry *view = &ticket->view;
    buffer copy = {.tensor = copy_for_node(ticket, found)};
    if (copy.tensor) return buffer_view(&copy, view);
    if (PyErr_Occurred()) return NULL;
    /* Return a new alias: a version alias is emptied when its tickets are dropped, and compiled
     * code drops them before it computes. */
    if (found->is_lent && geometry_equal(&found->view, view)) return call_alias(found->tensor);
    return buffer_view(found, view);
}

static PyObject *restore(const Ticket *ticket, bool retain) {
    Call *call = ticket->call;
    if (ledger_enter(call->ledger) < 0) return NULL;
    void *found = NULL;
    recoup_status status = recoup_ticket_restore(call->tape, ticket->id, retain, &found);
    PyObject *cause = status == RECOUP_OK || call->ledger->error_type
                          ? NULL
                          : PyUnicode_DecodeFSDefault(recoup_last_error());
    call_end_replays(call);
    PyObject *tensor = status == RECOUP_OK && found ? hand_out(ticket, found) : NULL;
    if (ledger_leave(call->ledger, cause ? RECOUP_OK : status) == 0 && cause)
        call_fail(call, status == RECOUP_LOST ? "lost" : "unread",
                  Py_BuildValue("OON", ticket->view.dtype, ticket->view.size, cause));
    return tensor;
}

static int enter_backward(Call *call) {
    if (call->is_recording) {
        call->has_effects = true; /* a re-run cannot serve a backward inside the block */
        return 0;
    }
    /* Negative if the user is only looking at a saved tensor. */
    long long pass = take_integer(PyObject_CallNoArgs(TORCH(backward_pass)));
    if (PyErr_Occurred()) return -1;
    if (pass == call->backward_pass) return 0;
    int retains = pass < 0 ? 1 : take_truth(METHOD0(call, begin_backward));
    if (retains < 0) return -1;
    call->backward_pass = pass;
    call->retains = retains;
    if (pass < 0 || call->planned_way == RECOUP_WAY_TAPE || !call->held_arguments) return 0;
    return take_nothing(METHOD(call, prepare_tickets, call->held_arguments));
}

static PyObject *unpack_value(const Ticket *ticket) {
    Call *call = ticket->call;
    long long version = ticket->version_alias ? tensor_version(ticket->version_alias) : 0;
    while (version == ticket->version) {
        PyObject *tensor = restore(ticket, call->is_recording || call->retains);
        if (tensor || !PyErr_Occurred() || !outside_gives_way(NULL, NULL)) return tensor;
    }
    call_fail(
        call, "written",
        Py_BuildValue("OOLL", ticket->view.dtype, ticket->view.size, ticket->version, version));
    return NULL;
}

/* The last resort: the block runs again as under PyTorch's checkpoint, and serves all its tickets.
 * If that does not give forward's results, `fall_back` raises the error that led here. */
static int fall_back(Call *call) {
    pending_error cause = error_set_aside();
    if (cause.type) PyErr_NormalizeException(&cause.type, &cause.error, &cause.traceback);
    (void)empty_all(call, NULL); /* or their tensors would add to the re-run's memory */
    PyObject *leaves =
        METHOD(call, fall_back, call->held_arguments, cause.error ? cause.error : Py_None);
    Py_XDECREF(cause.type);
    Py_XDECREF(cause.error);
    Py_XDECREF(cause.traceback);
    int status = leaves ? empty_all(call, leaves) : -1;
    Py_XDECREF(leaves);
    return status;
}

static PyObject *held_tensor(const Ticket *ticket) {
    PyObject *tensor = ticket->tensor;
    long long version = ticket->is_original ? tensor_version(tensor) : ticket->version;
    if (version == ticket->version) return Py_NewRef(tensor);
    call_fail(ticket->call, "written",
              Py_BuildValue("NNLL", PyObject_GetAttr(tensor, NAME(dtype)),
                            PyObject_GetAttr(tensor, NAME(shape)), ticket->version, version));
    return NULL;
}

static PyObject *remake(Ticket *ticket) {
    return fall_back(ticket->call) < 0 ? NULL : Py_XNewRef(ticket->tensor);
}

/* For a saved tensor that was written to. A re-run makes it anew if the block made it. If it came
 * from outside the block, the write is an error. */
static PyObject *remake_written(Ticket *ticket) {
    PyObject *written = Py_NewRef(ticket->tensor);
    PyObject *tensor = remake(ticket);
    if (tensor && is_dense(tensor) && dense_storage_id(tensor) == dense_storage_id(written)) {
        Py_DECREF(tensor);
        ticket->is_original = true;
        tensor = held_tensor(ticket);
    }
    Py_DECREF(written);
    return tensor;
}

static PyObject *find_tensor(Ticket *ticket) {
    Call *call = ticket->call;
    PyObject *tensor = NULL;
    if (ticket->tensor)
        tensor = held_tensor(ticket);
    else if (ticket->weight)
        tensor =
            weight_for_ticket(call, ticket->weight, ticket->is_parameter ? NULL : &ticket->view);
    else if (ticket->id != RECOUP_NONE)
        tensor = unpack_value(ticket);
    if (tensor || !call->held_arguments || call->is_recording || ticket->leaf == RECOUP_NONE ||
        (PyErr_Occurred() && !PyErr_ExceptionMatches(TORCH(RecoupError))))
        return tensor;
    return ticket->tensor ? remake_written(ticket) : remake(ticket);
}

static int put_back_from(Call *call, recoup_id first) {
    if (ledger_enter(call->ledger) < 0) return -1;
    if (call->tape) recoup_tape_put_back(call->tape, first);
    return ledger_leave(call->ledger, RECOUP_OK);
}

/* Whether backward will ask for no other ticket of the same call after this ticket. */
static bool is_last_to_serve(const Ticket *ticket) {
    if (ticket->previous && ticket->previous->node == ticket->node) return false;
    const Ticket *earlier = ticket->next;
    while (earlier && earlier->node == ticket->node) earlier = earlier->next;
    return !earlier;
}

/* A pass that retains the graph drops no ticket. But autograd runs the latest node first, so it has
 * finished with whatever later nodes saved. */
static PyObject *serve_retained(Ticket *ticket) {
    Call *call = ticket->call;
    const Ticket *later = ticket->previous;
    while (later && (later->node == ticket->node || later->id == RECOUP_NONE))
        later = later->previous;
    if (later && put_back_from(call, later->id) < 0) return NULL;
    PyObject *tensor = find_tensor(ticket);
    if (call->held_arguments && !ticket->is_original)
        Py_CLEAR(ticket->tensor); /* the next pass falls back again */
    if (tensor && is_last_to_serve(ticket) && put_back_from(call, 0) < 0) Py_CLEAR(tensor);
    return tensor;
}

static PyObject *serve(Ticket *ticket) {
    Call *call = ticket->call;
    if (enter_backward(call) < 0) return NULL;
    bool is_retained = call->retains && call->backward_pass >= 0 && ticket->leaf != RECOUP_NONE;
    return is_retained ? serve_retained(ticket) : find_tensor(ticket);
}

static PyObject *unpack(PyObject *module, PyObject *packed) {
    (void)module;
    if (Py_TYPE(packed) != binding.Ticket) return METHOD0(packed, unpack);
    Ticket *ticket = (Ticket *)packed;
    bool keys = keys_switch(false);
    ticket->call->aside++;
    PyObject *tensor = serve(ticket);
    if (tensor && ticket->type) {
        PyObject *bare = tensor;
        tensor = CALL(TORCH(dress), bare, ticket->type, ticket->attributes);
        Py_DECREF(bare);
    }
    ticket->call->aside--;
    keys_switch(keys);
    return tensor;
}

static void ticket_dealloc(PyObject *object) {
    Ticket *self = (Ticket *)object;
    Call *call = self->call;
    if (self->next) self->next->previous = self->previous;
    if (self->previous) self->previous->next = self->next;
    if (call->tickets == self) call->tickets = self->next;
    empty(self);
    geometry_clear(&self->view);
    Py_XDECREF(self->type);
    Py_XDECREF(self->attributes);
    if (!call->tickets && !call->is_recording) Py_CLEAR(call->held_arguments);
    Py_DECREF((PyObject *)call);
    free_instance(object);
}

/* collect(saved, versions, count, otherwise, tensor) is the pack hook of a re-run. It appends a
 * dense tensor and its version to the two lists, and returns their place. A tensor that is not
 * dense goes to `otherwise`, and so does the last of the `count` tensors that forward saved. */
static PyObject *collect(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 5 || !PyList_Check(args[0]) || !PyList_Check(args[1]) || !PyLong_Check(args[2]))
        return PyErr_Format(PyExc_TypeError,
                            "expected two lists, a count, a function and a tensor");
    if (!is_dense(args[4]) || PyList_Size(args[0]) + 1 >= PyLong_AsSsize_t(args[2]))
        return CALL(args[3], args[4]);
    bool keys = keys_switch(false);
    PyObject *alias = call_alias(args[4]);
    keys_switch(keys);
    PyObject *version = alias ? PyLong_FromLongLong(dense_version(alias)) : NULL;
    bool is_added =
        version && PyList_Append(args[0], alias) == 0 && PyList_Append(args[1], version) == 0;
    Py_XDECREF(alias);
    Py_XDECREF(version);
    return is_added ? PyLong_FromSsize_t(PyList_Size(args[0]) - 1) : NULL;
}

int add_ticket_type(PyObject *module) {
    static PyMethodDef functions[] = {{"unpack", unpack, METH_O, "The hook that redeems a ticket."},
                                      {"collect", (PyCFunction)(void (*)(void))collect,
                                       METH_FASTCALL, "The pack hook of a re-run."},
                                      {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, ticket_dealloc}, {0}};
    static PyType_Spec spec = {"recoup._engine.Ticket", sizeof(Ticket), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return add_type(module, &spec, &binding.Ticket) < 0 ? -1
                                                        : PyModule_AddFunctions(module, functions);
}
