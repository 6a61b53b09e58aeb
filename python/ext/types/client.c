#include "ext/base/device.h"
#include "ext/base/heap.h"
#include "ext/types/budget.h"
#include "ext/types/profile.h"
#include "ext/types/profile_columns.h"
#include "ext/types/store.h"

int parse_policy(PyObject *triple, void *policy) {
    recoup_policy *parsed = policy;
    int kind = 0;
    if (!PyArg_ParseTuple(triple, "idi", &kind, &parsed->share, &parsed->n_layer)) return 0;
    parsed->kind = (recoup_policy_kind)kind;
    return 1;
}

/* Client(ledger, (policy, share, n_layer), (budget kind, bytes), block count, tiers) */
static PyObject *client_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    Ledger *ledger = NULL;
    PyObject *tiers = NULL;
    recoup_settings settings = {0};
    if (!PyArg_ParseTuple(args, "O!O&O&iO!", binding.Ledger, &ledger, parse_policy,
                          &settings.policy, parse_budget, &settings.budget, &settings.block_count,
                          &PyTuple_Type, &tiers))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(tiers); i++) {
        PyObject *tier = PyTuple_GetItem(tiers, i);
        if (i >= RECOUP_MAX_TIERS || Py_TYPE(tier) != binding.Tier ||
            ((Tier *)tier)->ledger != ledger)
            return PyErr_Format(PyExc_TypeError, "expected a few tiers of the same ledger");
        settings.tiers[i] = ((Tier *)tier)->tier;
    }
    Client *self = (Client *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->ledger = (Ledger *)Py_NewRef((PyObject *)ledger);
    self->block_count = settings.block_count;
    if (ledger_enter(ledger) == 0 &&
        ledger_leave(ledger, recoup_client_new(ledger->ledger, &settings, &self->client)) == 0)
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void free_client(void *client, recoup_id unused) {
    (void)unused;
    recoup_client_free(client);
}

static PyObject *client_close(PyObject *object, PyObject *unused) {
    (void)unused;
    Client *self = (Client *)object;
    recoup_client *client = self->client;
    self->client = NULL;
    if (client) ledger_do(self->ledger, (chore){free_client, client, 0});
    Py_RETURN_NONE;
}

static void client_dealloc(PyObject *object) {
    Py_DECREF(client_close(object, NULL));
    Py_DECREF((PyObject *)((Client *)object)->ledger);
    free_instance(object);
}

static PyObject *set_budget(PyObject *object, PyObject *pair) {
    Client *self = (Client *)object;
    recoup_budget budget;
    if (!parse_budget(pair, &budget) || client_enter_nested(self) < 0 ||
        ledger_leave(self->ledger, recoup_client_set_budget(self->client, budget)) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *add_block(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Client *self = (Client *)object;
    if (client_enter(self) < 0) return NULL;
    recoup_status status = recoup_client_add_block(self->client);
    self->block_count += status == RECOUP_OK;
    return ledger_leave(self->ledger, status) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *budget_is_met(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Client *self = (Client *)object;
    if (client_enter(self) < 0) return NULL;
    bool met = recoup_client_budget_is_met(self->client);
    ledger_leave(self->ledger, RECOUP_OK);
    return PyBool_FromLong(met);
}

/* in_step(afresh): with `afresh`, a step that will never get its backward does not count. */
static PyObject *in_step(PyObject *object, PyObject *afresh) {
    Client *self = (Client *)object;
    if (client_enter(self) < 0) return NULL;
    bool within = recoup_step_has(self->client) &&
                  !(afresh == Py_True && recoup_step_is_stale(self->ledger->ledger));
    ledger_leave(self->ledger, RECOUP_OK);
    return PyBool_FromLong(within);
}

/* Returns whether the budget can be met; if not, shortfall() says why. */
static PyObject *begin_step(PyObject *object, PyObject *facts) {
    Client *self = (Client *)object;
    recoup_start start = {0};
    if (!parse_start(facts, &start) || client_enter(self) < 0) return NULL;
    const recoup_ledger *ledger = self->ledger->ledger;
    if (self->ledger->is_cpu && (!recoup_step_is_open(ledger) || recoup_step_is_stale(ledger)))
        heap_begin_step();
    recoup_status status = recoup_step_begin(self->client, &start);
    if (leave_step_call(self->ledger, status == RECOUP_OVER_BUDGET ? RECOUP_OK : status) < 0)
        return NULL;
    return PyBool_FromLong(status == RECOUP_OK);
}

static PyObject *bytes_tuple(recoup_bytes bytes) {
    return Py_BuildValue("LLL", (long long)bytes.kept_bytes, (long long)bytes.recomputed_bytes,
                         (long long)bytes.offloaded_bytes);
}

static PyObject *stats_dict(const Client *self) {
    recoup_stats stats = recoup_client_stats(self->client);
    if (!stats.steps) Py_RETURN_NONE;
    PyObject *blocks = PyList_New(self->block_count);
    for (int32_t i = 0; blocks && i < self->block_count; i++) {
        PyObject *block = bytes_tuple(stats.blocks[i]);
        if (!block || PyList_SetItem(blocks, i, block) < 0) Py_CLEAR(blocks);
    }
    return Py_BuildValue("{sKsKsLsLsdsdsdsdsdsisN}", "steps", (unsigned long long)stats.steps,
                         "steps_over_budget", (unsigned long long)stats.steps_over_budget,
                         "peak_bytes", (long long)stats.peak_bytes, "predicted_peak_bytes",
                         (long long)stats.predicted_peak_bytes, "step_seconds", stats.step_seconds,
                         "replay_seconds", stats.replay_seconds, "stall_seconds",
                         stats.stall_seconds, "plan_seconds", stats.plan_seconds, "replay_flops",
                         stats.replay_flops, "rerun_calls", stats.rerun_calls, "blocks", blocks);
}

static PyObject *stats(PyObject *object, PyObject *unused) {
    (void)unused;
    Client *self = (Client *)object;
    if (client_enter_nested(self) < 0) return NULL;
    PyObject *result = stats_dict(self);
    ledger_leave(self->ledger, RECOUP_OK);
    return result;
}

static PyObject *shortfall(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    static const column fields[] = {
        COLUMN(recoup_shortfall, budget_bytes), COLUMN(recoup_shortfall, floor_bytes),
        COLUMN(recoup_shortfall, held_bytes),   COLUMN(recoup_shortfall, offloaded_floor_bytes),
        COLUMN(recoup_shortfall, peak_bytes),   COLUMN(recoup_shortfall, block),
        COLUMN(recoup_shortfall, in_backward),  {0}};
    Client *self = (Client *)object;
    if (client_enter_nested(self) < 0) return NULL;
    recoup_shortfall found = recoup_client_shortfall(self->client);
    ledger_leave(self->ledger, RECOUP_OK);
    return dict_from_row(&(table){.columns = fields}, &found);
}

/* None, or the kind of notice with the engine's message for it. */
static PyObject *notice(PyObject *object, PyObject *unused) {
    (void)unused;
    Client *self = (Client *)object;
    if (client_enter_nested(self) < 0) return NULL;
    recoup_notice kind = recoup_client_notice(self->client);
    PyObject *result =
        kind == RECOUP_NOTICE_NONE
            ? Py_NewRef(Py_None)
            : Py_BuildValue("iN", (int)kind, PyUnicode_DecodeFSDefault(recoup_last_error()));
    ledger_leave(self->ledger, RECOUP_OK);
    return result;
}

/* For each call: its graph's structure, or None if it belongs to another model of the step. */
static PyObject *list_structures(const recoup_profile *profile, const recoup_client *client) {
    PyObject *list = PyList_New(0);
    const recoup_call *call = NULL;
    for (size_t i = 0; list && (call = recoup_profile_call(profile, i)); i++) {
        PyObject *item =
            recoup_profile_call_is_of(profile, i, client)
                ? PyLong_FromUnsignedLongLong(recoup_profile_structure(profile, call->graph))
                : Py_NewRef(Py_None);
        if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

/* The latest step as Planner takes it, and the structures of its calls. */
static PyObject *profile(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Client *self = (Client *)object;
    if (client_enter_nested(self) < 0) return NULL;
    recoup_profile *copy = NULL;
    recoup_status status = recoup_client_profile(self->client, &copy);
    PyObject *result = status == RECOUP_OK ? Py_BuildValue("NN", profile_to_dict(copy),
                                                           list_structures(copy, self->client))
                                           : NULL;
    recoup_profile_free(copy);
    return ledger_leave(self->ledger, status) < 0 ? NULL : result;
}

int add_client_types(PyObject *module) {
    static PyMethodDef client_methods[] = {{"close", client_close, METH_NOARGS, NULL},
                                           {"set_budget", set_budget, METH_O, NULL},
                                           {"add_block", add_block, METH_NOARGS, NULL},
                                           {"budget_is_met", budget_is_met, METH_NOARGS, NULL},
                                           {"in_step", in_step, METH_O, NULL},
                                           {"begin_step", begin_step, METH_O, NULL},
                                           {"stats", stats, METH_NOARGS, NULL},
                                           {"shortfall", shortfall, METH_NOARGS, NULL},
                                           {"notice", notice, METH_NOARGS, NULL},
                                           {"profile", profile, METH_NOARGS, NULL},
                                           {0}};
    static PyType_Slot client_slots[] = {{Py_tp_new, client_new},
                                         {Py_tp_dealloc, client_dealloc},
                                         {Py_tp_methods, client_methods},
                                         {0}};
    static PyType_Spec client = {"recoup._engine.Client", sizeof(Client), 0, Py_TPFLAGS_DEFAULT,
                                 client_slots};
    return add_tier_type(module) < 0 ? -1 : add_type(module, &client, &binding.Client);
}
