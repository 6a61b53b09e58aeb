/* Planner: makes plans for a profile, and needs no device. */
#include "ext/types/profile.h"
#include "ext/types/profile_columns.h"

#include "os/os.h"

typedef struct Planner {
    PyObject_HEAD recoup_profile *profile;
    bool is_busy; /* planning lets go of the GIL, and writes to the profile */
} Planner;

#define BYTES_COLUMNS(row)                                                                         \
    COLUMN_AS("kept_bytes", row, bytes.kept_bytes),                                                \
        COLUMN_AS("recomputed_bytes", row, bytes.recomputed_bytes),                                \
        COLUMN_AS("offloaded_bytes", row, bytes.offloaded_bytes)

static const column total_columns[] = {COLUMN(recoup_plan, fits),
                                       COLUMN(recoup_plan, peak_bytes),
                                       COLUMN(recoup_plan, peak_call),
                                       COLUMN(recoup_plan, peak_in_backward),
                                       COLUMN(recoup_plan, seconds),
                                       COLUMN(recoup_plan, plain_seconds),
                                       COLUMN(recoup_plan, replay_seconds),
                                       COLUMN(recoup_plan, stall_seconds),
                                       COLUMN(recoup_plan, replay_flops),
                                       BYTES_COLUMNS(recoup_plan),
                                       COLUMN(recoup_plan, weight_slots),
                                       COLUMN(recoup_plan, staying_bytes),
                                       COLUMN(recoup_plan, slot_bytes),
                                       COLUMN(recoup_plan, streamed_bytes),
                                       {0}};
static const column call_columns[] = {COLUMN(recoup_call_plan, rerun),
                                      COLUMN(recoup_call_plan, streamed),
                                      COLUMN(recoup_call_plan, replay_seconds),
                                      BYTES_COLUMNS(recoup_call_plan),
                                      {0}};
static const column transfer_columns[] = {COLUMN(recoup_transfer, call),
                                          COLUMN(recoup_transfer, value),
                                          COLUMN(recoup_transfer, tier),
                                          COLUMN(recoup_transfer, bytes),
                                          COLUMN(recoup_transfer, out_from_seconds),
                                          COLUMN(recoup_transfer, out_until_seconds),
                                          COLUMN(recoup_transfer, in_from_seconds),
                                          COLUMN(recoup_transfer, in_until_seconds),
                                          {0}};
static const column load_columns[] = {
    COLUMN(recoup_load, call),          COLUMN(recoup_load, tier),
    COLUMN(recoup_load, bytes),         COLUMN(recoup_load, from_seconds),
    COLUMN(recoup_load, until_seconds), {0}};
static const column point_columns[] = {COLUMN(recoup_point, call),
                                       COLUMN(recoup_point, bytes),
                                       COLUMN(recoup_point, from_seconds),
                                       COLUMN(recoup_point, stall_seconds),
                                       {0}};
static const column tier_columns[] = {{"", 0, COLUMN_INT64}, {0}};

static const table totals = {"plan", sizeof(recoup_plan), total_columns};
static const table calls = {"calls", sizeof(recoup_call_plan), call_columns};
static const table transfers = {"transfers", sizeof(recoup_transfer), transfer_columns};
static const table loads = {"loads", sizeof(recoup_load), load_columns};
static const table points = {"points", sizeof(recoup_point), point_columns};
static const table tiers = {"tier_bytes", sizeof(int64_t), tier_columns};

/* Planner(a dict of "graphs", "calls" and "lead_in_bytes") */
static PyObject *planner_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    PyObject *data = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &data)) return NULL;
    recoup_profile *profile = profile_from_dict(data);
    Planner *self = profile ? (Planner *)PyType_GenericAlloc(type, 0) : NULL;
    if (self)
        self->profile = profile;
    else
        recoup_profile_free(profile);
    return (PyObject *)self;
}

static void planner_dealloc(PyObject *object) {
    recoup_profile_free(((Planner *)object)->profile);
    free_instance(object);
}

static int parse_links(PyObject *links, void *result) {
    recoup_request *request = result;
    if (!PyTuple_Check(links) || PyTuple_Size(links) > RECOUP_MAX_TIERS) {
        PyErr_Format(PyExc_ValueError, "expected at most %d links", RECOUP_MAX_TIERS);
        return 0;
    }
    request->link_count = PyTuple_Size(links);
    for (size_t i = 0; i < request->link_count; i++) {
        recoup_link *link = &request->links[i];
        unsigned long long capacity = 0;
        unsigned long long scarce = 0;
        int frugal = 0;
        if (!PyArg_Parse(PyTuple_GetItem(links, (Py_ssize_t)i), "(KddddpK)", &capacity,
                         &link->out_bytes_per_second, &link->in_bytes_per_second,
                         &link->latency_seconds, &link->compute_seconds_per_byte, &frugal, &scarce))
            return 0;
        link->capacity_bytes = capacity;
        link->frugal = frugal;
        link->scarce_bytes = scarce;
    }
    return 1;
}

static PyObject *list_fates(const recoup_profile *profile, const recoup_plan *plan) {
    PyObject *list = PyList_New((Py_ssize_t)plan->call_count);
    for (size_t i = 0; list && i < plan->call_count; i++) {
        const recoup_graph *graph =
            recoup_profile_graph(profile, recoup_profile_call(profile, i)->graph);
        PyObject *fates =
            PyBytes_FromStringAndSize((const char *)plan->calls[i].fates, graph->value_count);
        if (!fates || PyList_SetItem(list, (Py_ssize_t)i, fates) < 0) Py_CLEAR(list);
    }
    return list;
}

/* A large step has millions of points, and making their lists takes longer than planning, so the
 * timeline is optional. */
static PyObject *plan_to_dict(const recoup_profile *profile, const recoup_plan *plan,
                              size_t link_count, bool with_timeline) {
    size_t transfer_count = with_timeline ? plan->transfer_count : 0;
    size_t load_count = with_timeline ? plan->load_count : 0;
    size_t point_count = with_timeline ? plan->point_count : 0;
    PyObject *dict = dict_from_row(&totals, plan);
    if (!dict) return NULL;
    if (dict_put(dict, tiers.name,
                 list_from_column(&tiers, tier_columns, plan->tier_bytes, link_count)) < 0 ||
        dict_put(dict, "fates", list_fates(profile, plan)) < 0 ||
        dict_put(dict, calls.name, columns_from_rows(&calls, plan->calls, plan->call_count)) < 0 ||
        dict_put(dict, transfers.name,
                 columns_from_rows(&transfers, plan->transfers, transfer_count)) < 0 ||
        dict_put(dict, loads.name, columns_from_rows(&loads, plan->loads, load_count)) < 0 ||
        dict_put(dict, points.name, columns_from_rows(&points, plan->points, point_count)) < 0)
        Py_CLEAR(dict);
    return dict;
}

/* plan((policy, share, n_layer), limit, links, streaming, home link or -1, frugal, with timeline)
 */
static PyObject *plan(PyObject *object, PyObject *args) {
    Planner *self = (Planner *)object;
    recoup_request request = {0};
    long long limit = 0;
    int streaming = 0;
    int home = 0;
    int frugal = 0;
    int with_timeline = 0;
    if (!PyArg_ParseTuple(args, "O&LO&iipp", parse_policy, &request.policy, &limit, parse_links,
                          &request, &streaming, &home, &frugal, &with_timeline))
        return NULL;
    if (self->is_busy) return PyErr_Format(PyExc_RuntimeError, "another thread is planning");
    request.limit_bytes = limit;
    request.streaming = (recoup_streaming){
        .kind = (recoup_streaming_kind)streaming, .has_home = home >= 0, .home_link = home};
    request.frugal = frugal;
    recoup_plan *made = NULL;
    self->is_busy = true;
    PyThreadState *state = PyEval_SaveThread();
    double began_seconds = rc_thread_seconds();
    recoup_status status = recoup_plan_new(self->profile, &request, &made);
    double seconds = rc_thread_seconds() - began_seconds;
    PyEval_RestoreThread(state);
    self->is_busy = false;
    if (status != RECOUP_OK) return raise_status(status);
    PyObject *dict = plan_to_dict(self->profile, made, request.link_count, with_timeline);
    recoup_plan_free(made);
    if (dict && dict_put(dict, "plan_seconds", PyFloat_FromDouble(seconds)) < 0) Py_CLEAR(dict);
    return dict;
}

int add_planner_type(PyObject *module) {
    static PyMethodDef methods[] = {{"plan", plan, METH_VARARGS, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, planner_new}, {Py_tp_dealloc, planner_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"recoup._engine.Planner", sizeof(Planner), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return add_type(module, &spec, &binding.Planner);
}
