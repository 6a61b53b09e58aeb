#include "store/worker.h"

#include "base/error.h"
#include "base/memory.h"
#include "os/os.h"

enum { BRIEF_MILLISECONDS = 50 };

struct rc_worker {
    rc_thread thread;
    rc_mutex lock;
    rc_condition submitted, finished;
    rc_job *first, *last;
    const rc_job *awaited; /* the job being waited for; only its end signals `finished` */
    bool stopping;
};

static void serve(void *argument) {
    rc_worker *worker = argument;
    rc_mutex_lock(&worker->lock);
    while (worker->first || !worker->stopping) {
        rc_job *job = worker->first;
        if (!job) {
            rc_condition_wait(&worker->submitted, &worker->lock);
            continue;
        }
        worker->first = job->next;
        rc_mutex_unlock(&worker->lock);
        job->run(job->argument);
        rc_mutex_lock(&worker->lock);
        job->done = true;
        if (job == worker->awaited) rc_condition_signal(&worker->finished);
    }
    rc_mutex_unlock(&worker->lock);
}

recoup_status rc_worker_new(const char *name, rc_worker **worker) {
    *worker = NULL;
    rc_worker *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->thread = (rc_thread){.run = serve, .argument = made};
    int error = -rc_thread_start(&made->thread, name);
    if (error) {
        rc_free(made);
        return rc_fail(RECOUP_NO_MEMORY, "cannot start the thread %s: %s", name,
                       rc_os_describe(error));
    }
    *worker = made;
    return RECOUP_OK;
}

void rc_worker_free(rc_worker *worker) {
    if (!worker) return;
    rc_mutex_lock(&worker->lock);
    worker->stopping = true;
    rc_mutex_unlock(&worker->lock);
    rc_condition_signal(&worker->submitted);
    rc_thread_join(&worker->thread);
    rc_free(worker);
}

void rc_worker_submit(rc_worker *worker, rc_job *job) {
    job->next = NULL;
    job->done = false;
    rc_mutex_lock(&worker->lock);
    *(worker->first ? &worker->last->next : &worker->first) = job;
    worker->last = job;
    rc_mutex_unlock(&worker->lock);
    rc_condition_signal(&worker->submitted);
}

void rc_worker_await(rc_worker *worker, const rc_job *job) {
    rc_mutex_lock(&worker->lock);
    worker->awaited = job;
    while (!job->done) rc_condition_wait(&worker->finished, &worker->lock);
    worker->awaited = NULL;
    rc_mutex_unlock(&worker->lock);
}

bool rc_worker_is_done(rc_worker *worker, const rc_job *job) {
    rc_mutex_lock(&worker->lock);
    bool done = job->done;
    rc_mutex_unlock(&worker->lock);
    return done;
}

bool rc_worker_await_briefly(rc_worker *worker, const rc_job *job) {
    rc_mutex_lock(&worker->lock);
    worker->awaited = job;
    if (!job->done)
        (void)rc_condition_wait_for(&worker->finished, &worker->lock, BRIEF_MILLISECONDS);
    worker->awaited = NULL;
    bool done = job->done;
    rc_mutex_unlock(&worker->lock);
    return done;
}

static void do_nothing(void *argument) { (void)argument; }

void rc_worker_drain(rc_worker *worker) {
    rc_job last = {.run = do_nothing};
    rc_worker_submit(worker, &last);
    rc_worker_await(worker, &last);
}
