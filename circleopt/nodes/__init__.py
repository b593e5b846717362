"""One typed class per operator, with named operands and keyword options."""

from circleopt.nodes.arrays import *
from circleopt.nodes.base import Multiple as Multiple
from circleopt.nodes.base import Node as Node
from circleopt.nodes.base import Out as Out
from circleopt.nodes.calls import *
from circleopt.nodes.elementwise import *
from circleopt.nodes.internal import *
from circleopt.nodes.leaves import Const as Const
from circleopt.nodes.leaves import Encoded as Encoded
from circleopt.nodes.leaves import Input as Input
from circleopt.nodes.leaves import Leaf as Leaf
from circleopt.nodes.leaves import Output as Output
from circleopt.nodes.leaves import Scratch as Scratch
from circleopt.nodes.leaves import Variable as Variable
from circleopt.nodes.leaves import i32 as i32
from circleopt.nodes.movement import *
from circleopt.nodes.neural import *
from circleopt.nodes.stablehlo import *
from circleopt.nodes.state import *
from circleopt.nodes.traits import *
from circleopt.schema.options import ActivationFunctionType
from circleopt.schema.options import MirrorPadMode as MirrorPadMode
from circleopt.schema.options import Padding as Padding
from circleopt.schema.options import RoPEMode as RoPEMode

Act = ActivationFunctionType
