import torch

from zerostream.weights.upload import PIECE_BYTES, upload


def test_tensors_of_any_size_type_and_layout_arrive_whole(device):
    tensors = {
        "scalar": torch.tensor(3.0),
        "ragged": torch.randn(5 * PIECE_BYTES // 2 + 7).bfloat16(),
        "transposed": torch.randn(1000, 900).T,
        "offset": torch.randn(700, 1000)[3:],
    }
    copies = upload(tensors, device)
    assert {copy.device.type for copy in copies.values()} == {device.type}
    torch.testing.assert_close(copies, tensors, atol=0, rtol=0, check_device=False)
