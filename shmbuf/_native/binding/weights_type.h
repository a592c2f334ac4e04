/* Weights: one process's access to a set of weights. WeightsPin: a pin that Python holds, to save.
 */
#pragma once

#include "python.h"

extern PyType_Spec weights_spec, weights_pin_spec;
extern PyTypeObject *weights_type;
