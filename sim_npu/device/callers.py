from sim_npu.verdict.callers import caller as caller
from sim_npu.verdict.callers import is_inside as is_inside
