#pragma once

#include "wrapq/analysis/compare.h"
#include "wrapq/analysis/quantizer_table.h"
#include "wrapq/analysis/step_summary.h"
#include "wrapq/analysis/verdict.h"
#include "wrapq/core/checkpoint.h"
#include "wrapq/core/pipeline.h"
#include "wrapq/core/presets.h"
#include "wrapq/core/snapshot.h"
#include "wrapq/core/step.h"
#include "wrapq/core/structure.h"
#include "wrapq/core/training.h"
#include "wrapq/observers/entropy.h"
#include "wrapq/observers/min_max.h"
#include "wrapq/observers/moving_average.h"
#include "wrapq/observers/mse.h"
#include "wrapq/observers/percentile.h"
#include "wrapq/wrappers/conv.h"
#include "wrapq/wrappers/identity.h"
#include "wrapq/wrappers/layer_norm.h"
#include "wrapq/wrappers/text/text_model.h"

#ifdef WRAPQ_WITH_ONNX
#include "wrapq/onnx/export.h"
#include "wrapq/onnx/inspect.h"
#include "wrapq/onnx/model.h"
#include "wrapq/onnx/variants.h"
#endif
