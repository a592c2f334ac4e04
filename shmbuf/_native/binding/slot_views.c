#include "slot_views.h"

#include <pthread.h>

/* Each detached slot is a mapping, of which a process may have about 65,000. A reader that keeps
 * more than this many of one field gets ordinary copies of it, which also cost less. */
#define MOST_DETACHED 64

static struct slot_views *attached;
static _Thread_local bool forking;

static void unlist(struct slot_views *views) {
    if (views->link && (*views->link = views->next)) {
        views->next->link = views->link;
    }
    views->link = NULL;
}

static void views_drop(struct slot_views *views) {
    if (views && !--views->references) {
        Ring *ring = views->ring;
        unlist(views);
        alias_unmap(&views->alias);
        free(views);
        Py_DECREF(ring);
    }
}

static struct slot_views *views_new(Ring *ring, size_t slot, bool writing) {
    size_t count = ring->field_count + 1, slot_bytes = ring->ring.slot_bytes;
    struct slot_views *views = new_items(1, sizeof *views + count * sizeof *views->fields);
    if (!views) {
        return NULL;
    }
    if (!(views->data =
              alias_map(ring->ring.data + slot * slot_bytes, slot_bytes, &views->alias))) {
        raise_from("mremap");
        free(views);
        return NULL;
    }
    if (writing) {
        alias_populate(&views->alias);
    }
    views->ring = (Ring *)Py_NewRef((PyObject *)ring);
    views->references = 1;
    for (size_t i = 0; i < count; i++) {
        views->fields[i].views = views;
    }
    if ((views->next = attached)) {
        attached->link = &views->next;
    }
    *(views->link = &attached) = views;
    return views;
}

struct slot_views *views_take(Ring *ring, size_t slot, bool writing) {
    struct slot_views *views = ring->views[slot];
    ring->views[slot] = NULL;
    if (views && views->detached) {
        views_drop(views);
        views = NULL;
    }
    if (views || (views = views_new(ring, slot, writing))) {
        views->leased = true;
        views->lease_number++;
        views->lease_capsules = 0;
    }
    return views;
}

void views_put_back(struct slot_views *views, size_t slot) {
    struct slot_views **place = &views->ring->views[slot];
    views->leased = false;
    if (views->detached || *place) {
        views_drop(views);
    } else {
        *place = views;
    }
}

/* Frees the slot, if it is withheld. Its views must be dead or detached. */
static void stop_withholding(struct slot_views *views) {
    Ring *ring = views->ring;
    if (views->withheld) {
        views->withheld = false;
        if (!ring_is_inherited(ring)) {
            ring_release(&ring->ring, &views->withheld_lease);
        }
        ring->withheld--;
    }
}

static void capsule_died(PyObject *capsule) {
    struct field_views *viewed = PyCapsule_GetPointer(capsule, NULL);
    struct slot_views *views = viewed->views;
    Ring *ring = views->ring;
    struct ring_field *field = &ring->fields[viewed - views->fields];
    if (!--viewed->capsules && views->detached && field->size) {
        field->detached--;
        /* A small field that is kept for long must not keep a large one's memory. */
        struct field_views *whole = &views->fields[ring->field_count];
        if (viewed != whole && !whole->capsules) {
            drop_pages(views->data + field->offset, field->size);
        }
    }
    if ((uintptr_t)PyCapsule_GetContext(capsule) == views->lease_number &&
        !--views->lease_capsules) {
        stop_withholding(views);
    }
    views_drop(views);
}

/* An array over a field's bytes. It takes over the reference to `base`, which may be NULL. */
static PyObject *array_over(const struct slot_views *views, const struct ring_field *field,
                            bool writable, PyObject *base) {
    if (!base) {
        return NULL;
    }
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef((PyObject *)field->dtype),
                             field->shape.len, field->shape.ptr, NULL, views->data + field->offset,
                             writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (!array) {
        Py_DECREF(base);
    } else if (PyArray_SetBaseObject((PyArrayObject *)array, base) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

static PyObject *new_capsule(struct field_views *viewed) {
    PyObject *capsule = PyCapsule_New(viewed, NULL, capsule_died);
    if (capsule) {
        PyCapsule_SetContext(capsule, (void *)viewed->views->lease_number);
        viewed->capsules++;
        viewed->views->lease_capsules++;
        viewed->views->references++;
    }
    return capsule;
}

static PyObject *read_only_copy(PyObject *array) {
    PyObject *copy = PyArray_NewLikeArray((PyArrayObject *)array, NPY_CORDER, NULL, 0);
    if (copy) {
        memcpy(PyArray_DATA((PyArrayObject *)copy), PyArray_DATA((PyArrayObject *)array),
               (size_t)PyArray_Size(array) * (size_t)PyArray_ITEMSIZE((PyArrayObject *)array));
        PyArray_CLEARFLAGS((PyArrayObject *)copy, NPY_ARRAY_WRITEABLE);
    }
    Py_DECREF(array);
    return copy;
}

/* Once the whole slot is viewed, its fields must lie in it. */
static void forget_copies(struct slot_views *views) {
    for (size_t i = 0; i < views->ring->field_count; i++) {
        PyArrayObject *array = (PyArrayObject *)views->fields[i].array;
        if (array && !PyArray_BASE(array)) {
            Py_CLEAR(views->fields[i].array);
        }
    }
}

PyObject *views_array(struct slot_views *views, size_t index, bool writable) {
    const struct ring_field *field = &views->ring->fields[index];
    struct field_views *viewed = &views->fields[index];
    struct field_views *whole = &views->fields[views->ring->field_count];
    if (viewed->array) {
        return viewed->array;
    }
    PyObject *array = array_over(views, field, writable, new_capsule(viewed));
    if (!array) {
        return NULL;
    }
    if (writable) {
        viewed->array = array_over(views, field, true, array);
        viewed->root = viewed->array ? array : NULL;
    } else if (viewed == whole) {
        viewed->array = array;
        forget_copies(views);
    } else {
        bool hoarded = field->detached >= MOST_DETACHED && !whole->array;
        viewed->array = hoarded ? read_only_copy(array) : array;
    }
    return viewed->array;
}

/* Returns whether a derived array is alive. `array` itself has the one other reference. */
static bool turn_read_only(struct field_views *viewed) {
    if (!viewed->root) {
        return false;
    }
    PyArray_CLEARFLAGS((PyArrayObject *)viewed->array, NPY_ARRAY_WRITEABLE);
    PyArray_CLEARFLAGS((PyArrayObject *)viewed->root, NPY_ARRAY_WRITEABLE);
    return Py_REFCNT(viewed->root) > 1;
}

bool views_end_lease(struct slot_views *views) {
    bool derived = false;
    for (size_t i = 0; i <= views->ring->field_count; i++) {
        struct field_views *viewed = &views->fields[i];
        derived |= turn_read_only(viewed);
        viewed->root = NULL;
        Py_CLEAR(viewed->array);
    }
    return derived;
}

static bool is_viewed(const struct slot_views *views, size_t index) {
    return views->fields[index].capsules && views->ring->fields[index].size;
}

/* Copies the fields that are viewed. If none is, the copy has no pages. */
static bool copy_viewed(const struct slot_views *views, struct private_copy *copy) {
    const struct ring_field *fields = views->ring->fields;
    size_t whole = views->ring->field_count, start = SIZE_MAX, end = 0, used = 0;
    size_t first = is_viewed(views, whole) ? whole : 0;
    *copy = (struct private_copy){0};
    for (size_t i = first; i <= whole; i++) {
        if (is_viewed(views, i)) {
            start = MIN(start, fields[i].offset);
            end = MAX(end, fields[i].offset + fields[i].size);
            used += fields[i].size;
        }
    }
    if (end && !private_copy_begin(copy, views->data + start, views->data + end, used)) {
        return false;
    }
    for (size_t i = first; i <= whole; i++) {
        if (is_viewed(views, i)) {
            private_copy_add(copy, views->data + fields[i].offset, fields[i].size);
            CRASH_POINT("views.copying");
        }
    }
    return true;
}

static bool install(struct slot_views *views, struct private_copy *copy) {
    if (!copy->pages.size) {
        alias_unmap(&views->alias);
    } else if (!private_copy_install(copy, &views->alias)) {
        return false;
    }
    unlist(views);
    views->detached = true;
    for (size_t i = 0; i <= views->ring->field_count; i++) {
        views->ring->fields[i].detached += is_viewed(views, i);
    }
    return true;
}

bool views_detach(struct slot_views *views) {
    struct private_copy copy;
    if (!views->detached && !(copy_viewed(views, &copy) && install(views, &copy))) {
        return false;
    }
    CRASH_POINT("views.detached");
    stop_withholding(views);
    return true;
}

static void detach_all(Ring *ring) {
    for (size_t slot = 0; slot < ring->ring.slot_count; slot++) {
        struct slot_views *views = ring->views[slot];
        if (views) {
            ring->views[slot] = NULL;
            views_detach(views); /* if it fails, a withheld slot stays so until its views die */
            views_drop(views);
        }
    }
}

void ring_let_go_if_unused(Ring *ring) {
    if (!ring->endpoint.closed) {
        return;
    }
    detach_all(ring);
    if (!ring->endpoint.calls && !ring->leases && !ring->withheld) {
        Py_CLEAR(ring->endpoint.mapping);
        Py_CLEAR(ring->liveness_lock);
    }
}

/* The parent may free a slot as soon as it has forked, so it makes the child's copies beforehand.
 * Views that have outlived their lease are detached for both, which then share one copy. */
static void before_fork(void) {
    for (struct slot_views *views = forking ? attached : NULL, *next; views; views = next) {
        next = views->next;
        if (views->leased) {
            copy_viewed(views, &views->for_child);
        } else if (views->references > 1) {
            views_detach(views);
        }
    }
}

static void after_fork_in_parent(void) {
    for (struct slot_views *views = forking ? attached : NULL; views; views = views->next) {
        alias_unmap(&views->for_child.pages);
    }
    forking = false;
}

static void after_fork_in_child(void) {
    for (struct slot_views *views = forking ? attached : NULL, *next; views; views = next) {
        next = views->next;
        for (size_t i = 0; i <= views->ring->field_count; i++) {
            turn_read_only(&views->fields[i]);
        }
        if (views->for_child.pages.size) {
            install(views, &views->for_child);
        } else {
            views_detach(views);
        }
    }
    forking = false;
}

void views_expect_fork(void) {
    static bool registered;
    if (!registered) {
        registered = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child) == 0;
    }
    forking = true;
}
