// The whole public API. It needs no Python, torch or CUDA header.
#pragma once

#include <latens/attention.h>
#include <latens/cache.h>
#include <latens/error.h>
#include <latens/selection.h>
#include <latens/serving.h>
#include <latens/tensor.h>
#include <latens/weights.h>
