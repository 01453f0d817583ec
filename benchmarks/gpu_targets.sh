#!/usr/bin/env bash
# The GPU figures of docs/performance.md, on random weights of real shapes. Needs 80 GB of GPU memory.
set -u
shapes=$(dirname "$0")/shapes
draft="--speculative-draft-model-path $shapes"
plain="--speculative-algorithm NONE"
dflash="--speculative-algorithm DFLASH $draft/llama-8b-dflash"
tree="--speculative-algorithm EAGLE3 --speculative-num-steps 5 --speculative-eagle-topk 4 --speculative-num-draft-tokens 32"
bf16="--speculative-draft-model-quantization unquant"

# Contexts run from 380 to 636 tokens.
bench() {
    python -m forerun bench "$shapes/$1" --load-format dummy --max-running-requests 32 \
        --context 380 --max-new-tokens 256 --rounds 3 "${@:2}"
}

bench llama-8b --streams 1 32 --engine "plain=$plain" --server "plain-http=$plain"
# One chunk takes all the prompts, and whole steps reach the cap, so that every step has all the streams.
bench llama-8b --streams 32 --simulate 4 --chunked-prefill-size 12288 --max-new-tokens 257 \
    --engine "dflash-8=$dflash --speculative-num-draft-tokens 8"
bench llama-8b --simulate 4 --engine "dflash-16=$dflash" --engine "eagle3=$tree $draft/llama-8b-eagle3"
bench llama-8b --simulate 4 --engine "dflash-16-bf16=$dflash $bf16" --engine "eagle3-bf16=$tree $draft/llama-8b-eagle3 $bf16"
bench llama-8b --context 4096 --max-new-tokens 8 --engine "plain=$plain"
bench llama-1b --engine "plain=$plain"
bench qwen3-8b --simulate 4 \
    --engine "dflash-16=--speculative-algorithm DFLASH $draft/qwen3-8b-dflash" \
    --engine "dspark-7=--speculative-algorithm DSPARK $draft/qwen3-8b-dspark" \
    --engine "eagle3=$tree $draft/qwen3-8b-eagle3"
bench llama-8b --quantization fp8 --simulate 4 --engine "dflash-16-fp8=$dflash"
bench llama-8b --quantization fp8 --streams 32 --simulate 4 --chunked-prefill-size 12288 --max-new-tokens 257 \
    --engine "dflash-8-fp8=$dflash --speculative-num-draft-tokens 8"
bench llama-8b --engine "int8=$plain --quantization int8" --engine "int4=$plain --quantization int4"
bench qwen3-8b --engine "plain=$plain"
bench qwen3.5-9b --engine "plain=$plain"
bench qwen3.5-9b --simulate 3 --engine "mtp=--speculative-algorithm NEXTN"
bench qwen3-30b-a3b --max-total-tokens 32768 --engine "plain=$plain"
bench qwen3-30b-a3b --max-total-tokens 32768 --simulate 3 \
    --engine "eagle3=--speculative-algorithm EAGLE3 $draft/qwen3-30b-a3b-eagle3"
python "$(dirname "$0")/nothing_accepted.py" "$shapes/llama-8b" --load-format dummy \
    --streams 1 4 16 64 256 --context 32 --tokens 128 --rounds 3
