// x [count, cols] times each of up to four transposed matrices. `out` holds the results [count, rows] one after another.
// `places` has seven words for each matrix, and then the count.
// Grid: lanes, groups of INPUTS inputs, groups of rows. The body of a kernel, like the other .metal files.
firewing::Share share{thread_position_in_grid.z, 0u, places[28], thread_index_in_simdgroup};
uint inputs[INPUTS];
UNROLL for (uint n = 0; n < uint(INPUTS); ++n) inputs[n] = metal::min(thread_position_in_grid.y * uint(INPUTS) + n, share.count - 1u);
if (firewing::matmul<KIND0, INPUTS>(firewing::weights_at(bytes0, places), share, x, inputs, out)) return;
if (firewing::matmul<KIND1, INPUTS>(firewing::weights_at(bytes1, places + 7), share, x, inputs, out)) return;
if (firewing::matmul<KIND2, INPUTS>(firewing::weights_at(bytes2, places + 14), share, x, inputs, out)) return;
firewing::matmul<KIND3, INPUTS>(firewing::weights_at(bytes3, places + 21), share, x, inputs, out);
