"""MiniMax-M3's attention, over the blocks of keys that each token has chosen."""
