"""StableHLO operators, which passes carry along unchanged."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.nodes.base import Node
from circleopt.nodes.calls import Foreign
from circleopt.schema import options as opt


class StablehloElementwise(Node):
    """All operands have the shape of the result."""

    xs: Sequence[Node]


class StablehloAbs(StablehloElementwise, code="STABLEHLO_ABS"): ...


class StablehloAdd(StablehloElementwise, code="STABLEHLO_ADD"): ...


class StablehloAnd(StablehloElementwise, code="STABLEHLO_AND"): ...


class StablehloCbrt(StablehloElementwise, code="STABLEHLO_CBRT"): ...


class StablehloCosine(StablehloElementwise, code="STABLEHLO_COSINE"): ...


class StablehloDivide(StablehloElementwise, code="STABLEHLO_DIVIDE"): ...


class StablehloExponential(StablehloElementwise, code="STABLEHLO_EXPONENTIAL"): ...


class StablehloFloor(StablehloElementwise, code="STABLEHLO_FLOOR"): ...


class StablehloLog(StablehloElementwise, code="STABLEHLO_LOG"): ...


class StablehloLogistic(StablehloElementwise, code="STABLEHLO_LOGISTIC"): ...


class StablehloMaximum(StablehloElementwise, code="STABLEHLO_MAXIMUM"): ...


class StablehloMinimum(StablehloElementwise, code="STABLEHLO_MINIMUM"): ...


class StablehloMultiply(StablehloElementwise, code="STABLEHLO_MULTIPLY"): ...


class StablehloNegate(StablehloElementwise, code="STABLEHLO_NEGATE"): ...


class StablehloOr(StablehloElementwise, code="STABLEHLO_OR"): ...


class StablehloPower(StablehloElementwise, code="STABLEHLO_POWER"): ...


class StablehloRemainder(StablehloElementwise, code="STABLEHLO_REMAINDER"): ...


class StablehloRsqrt(StablehloElementwise, code="STABLEHLO_RSQRT"): ...


class StablehloShiftLeft(
    StablehloElementwise, code="STABLEHLO_SHIFT_LEFT", table="StablehloShiftLeftOptions"
): ...


class StablehloSubtract(StablehloElementwise, code="STABLEHLO_SUBTRACT"): ...


class StablehloTanh(StablehloElementwise, code="STABLEHLO_TANH"): ...


class StablehloBroadcastInDim(
    Foreign, opt.StablehloBroadcastInDimOptions, code="STABLEHLO_BROADCAST_IN_DIM"
): ...


class StablehloCase(Foreign, opt.StablehloCaseOptions, code="STABLEHLO_CASE"): ...


class StablehloClamp(Foreign, code="STABLEHLO_CLAMP"): ...


class StablehloCompare(Foreign, opt.StablehloCompareOptions, code="STABLEHLO_COMPARE"): ...


class StablehloConcatenate(
    Foreign, opt.StablehloConcatenateOptions, code="STABLEHLO_CONCATENATE"
): ...


class StablehloConvert(Foreign, code="STABLEHLO_CONVERT"): ...


class StablehloConvolution(
    Foreign, opt.StablehloConvolutionOptions, code="STABLEHLO_CONVOLUTION"
): ...


class StablehloCustomCall(
    Foreign, opt.StablehloCustomCallOptions, code="STABLEHLO_CUSTOM_CALL"
): ...


class StablehloDotGeneral(
    Foreign, opt.StablehloDotGeneralOptions, code="STABLEHLO_DOT_GENERAL"
): ...


class StablehloDynamicSlice(
    Foreign, opt.StablehloDynamicSliceOptions, code="STABLEHLO_DYNAMIC_SLICE"
): ...


class StablehloDynamicUpdateSlice(Foreign, code="STABLEHLO_DYNAMIC_UPDATE_SLICE"): ...


class StablehloGather(Foreign, opt.StablehloGatherOptions, code="STABLEHLO_GATHER"): ...


class StablehloIota(Foreign, opt.StablehloIotaOptions, code="STABLEHLO_IOTA"): ...


class StablehloPad(Foreign, opt.StablehloPadOptions, code="STABLEHLO_PAD"): ...


class StablehloReduce(Foreign, opt.StablehloReduceOptions, code="STABLEHLO_REDUCE"): ...


class StablehloReduceWindow(
    Foreign, opt.StablehloReduceWindowOptions, code="STABLEHLO_REDUCE_WINDOW"
): ...


class StablehloReshape(Foreign, code="STABLEHLO_RESHAPE"): ...


class StablehloRngBitGenerator(
    Foreign, opt.StablehloRngBitGeneratorOptions, code="STABLEHLO_RNG_BIT_GENERATOR"
): ...


class StablehloScatter(Foreign, opt.StablehloScatterOptions, code="STABLEHLO_SCATTER"): ...


class StablehloSelect(Foreign, code="STABLEHLO_SELECT"): ...


class StablehloSlice(Foreign, opt.StablehloSliceOptions, code="STABLEHLO_SLICE"): ...


class StablehloSort(Foreign, opt.StablehloSortOptions, code="STABLEHLO_SORT"): ...


class StablehloTranspose(Foreign, opt.StablehloTransposeOptions, code="STABLEHLO_TRANSPOSE"): ...


class StablehloWhile(Foreign, opt.StablehloWhileOptions, code="STABLEHLO_WHILE"): ...
