"""What the `sleeper` fixture gives. Import it only once the stand-in is installed."""

import mmap

import acl
import torch


class Sleeper:
    """An allocator as a server writes one."""

    def __init__(self, extension):
        self.extension, self.handles, self.backups = extension, {}, {}
        extension.init_module(lambda x: self.handles.update({x[2]: x}), self.handles.pop)
        self.allocator = torch.npu.memory.NPUPluggableAllocator(None, "my_malloc", "my_free")
        self.pool = torch.npu.MemPool(self.allocator._allocator)

    def own(self, tensor):
        with torch.npu.use_mem_pool(self.pool):
            return tensor.to("npu", copy=True)

    def sleep(self, *, keep=False, wait=True):
        if wait:
            torch.npu.synchronize()
        for address, handle in self.handles.items():
            if keep:
                host = torch.frombuffer(mmap.mmap(-1, handle[1]), dtype=torch.uint8)
                torch.ops._C_ascend.register_pinned_host_mmap(host)
                self.backups[address] = host
                assert acl.rt.memcpy(host.data_ptr(), handle[1], address, handle[1], 2) == 0
            self.extension.python_unmap_and_release(*handle)

    def wake(self):
        for address, handle in self.handles.items():
            self.extension.python_create_and_map(*handle)
            if (host := self.backups.pop(address, None)) is not None:
                assert acl.rt.memcpy(address, handle[1], host.data_ptr(), handle[1], 1) == 0
                torch.ops._C_ascend.unregister_pinned_host_mmap(host)

    def discard(self):
        self.sleep()
        self.wake()
