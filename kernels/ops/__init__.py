"""The operations: each docstring is the contract that both back ends meet."""

# ruff: noqa: F401
from cudacnn.kernels.ops.attention import Attention, AttentionGradient
from cudacnn.kernels.ops.back_to_back import BackToBack, BackToBackConvs, BackToBackGradients
from cudacnn.kernels.ops.base import Group, Op, Program
from cudacnn.kernels.ops.broadcast import Broadcast, Reduce
from cudacnn.kernels.ops.channel_norm import (
    LayerNorm,
    LayerNormGradient,
    Response,
    ResponseNorm,
    ResponseNormGradient,
)
from cudacnn.kernels.ops.convolution import (
    Conv,
    ConvInputGradient,
    ConvPass,
    ConvWeightGradient,
    FftConv,
    FftConvGradient,
    MixWeights,
    MixWeightsGradient,
    ThroughStatistics,
    conv_tensors,
    is_dense,
    multiply_flops,
    spectrum_shape,
)
from cudacnn.kernels.ops.depthwise import ActivatedDepthwise, DepthwiseGradients, DepthwisePass
from cudacnn.kernels.ops.folding import (
    ConvStatistics,
    ConvStatisticsGradient,
    FoldedGradient,
    ScaleWeights,
)
from cudacnn.kernels.ops.learning import (
    ADAM_EPSILON,
    LOSS_SCALE_GROWTH_STEPS,
    MAX_LOSS_SCALE,
    MIN_LOSS_SCALE,
    NEWTON_SCHULZ,
    Accumulate,
    AllReduce,
    Cast,
    ClipGradNorm,
    DualStep,
    Loss,
    MuonMatrix,
    Orthogonalize,
    Rule,
    SmallHead,
    SparsityPenalty,
    UnscaleGradients,
    Update,
)
from cudacnn.kernels.ops.movement import (
    ELASTIC_RADIUS,
    ELASTIC_SIGMA,
    NOISE_SALT,
    Augment,
    Gather,
    LoadFeatures,
    NextBatch,
    Unfold,
)
from cudacnn.kernels.ops.norm_on_load import NormGradientOnLoad
from cudacnn.kernels.ops.pointwise import (
    IDENTITY,
    NO_ACTIVATION,
    ActivationBackward,
    BatchNormBackward,
    Dropout,
    FrozenStatistics,
    Function,
    FunctionName,
    LearnedScaleBackward,
    Merge,
    MergeGradient,
    MergeMode,
    Pointwise,
    PointwiseGradient,
    Pooling,
    PoolingBackward,
    Preactivation,
    ScaleBackward,
    Scaling,
    Statistics,
)
from cudacnn.kernels.ops.pooled import Pooled, PooledConv, PooledGradients
from cudacnn.kernels.ops.squeeze_excite import (
    MAX_GATED_IMAGES,
    Activated,
    Excite,
    GateGradient,
    Squeeze,
    SqueezeExciteGradient,
)
from cudacnn.kernels.ops.window import Triple, Window
