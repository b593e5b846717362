"""One typed class per operator, with named operands and keyword options."""

from circleopt.nodes.arrays import *
from circleopt.nodes.base import Multiple as Multiple
from circleopt.nodes.base import Node as Node
from circleopt.nodes.base import Out as Out
from circleopt.nodes.calls import *
from circleopt.nodes.elementwise import *
from circleopt.nodes.internal import *
from circleopt.nodes.leaves import *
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
