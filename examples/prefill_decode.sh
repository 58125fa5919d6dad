#!/usr/bin/env bash
# A prefill server and a decode server behind vLLM-Ascend's proxy, which is at 127.0.0.1:8000.
#
#   sim-npu exec --loopback --devices=2 examples/prefill_decode.sh MODEL [COMMAND...]
#
# COMMAND runs once all three answer, and by default asks one question. If a server ends, so does
# everything else, with an error. LAYERWISE=true pushes each layer's cache as soon as it is ready,
# and LOGS names a folder for the logs.
set -euo pipefail
model=${1:?Give a model: a folder, or the name of one that has been downloaded.}
shift
layerwise=${LAYERWISE:-false}
logs=${LOGS:-$(mktemp -d)}
examples=$(python -c 'import sys; print(sys.prefix)')/share/vllm-ascend
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export no_proxy=127.0.0.1
declare -A names

finish() {
  kill $(jobs -p) 2>/dev/null || true
  wait
}
trap finish EXIT

serve() { # name, role, device, port
  local sizes='{"dp_size": 1, "tp_size": 1}'
  ASCEND_RT_VISIBLE_DEVICES=$3 vllm serve "$model" --host=127.0.0.1 --port="$4" \
    --enforce-eager --max-model-len=512 --max-num-batched-tokens=128 --max-num-seqs=4 \
    --kv-transfer-config='{
      "kv_connector": "MooncakeConnectorV2",
      "kv_role": "'"$2"'",
      "kv_port": '"$(($4 + 20000))"',
      "kv_connector_extra_config": {
        "prefill": '"$sizes"', "decode": '"$sizes"', "use_layerwise": '"$layerwise"'
      }
    }' >"$logs/$1.log" 2>&1 &
  names[$!]=$1
}

# Runs a command for as long as every server lives.
while_serving() {
  local ended=0 status=0
  (trap - INT QUIT && "$@") <&0 & # Otherwise a job ignores Ctrl-C.
  local command=$!
  wait -n -p ended "$command" "${!names[@]}" || status=$?
  if [[ $ended != "$command" ]]; then
    tail -n 20 "$logs/${names[$ended]}.log" >&2
    echo "The ${names[$ended]} server has ended with status $status. Its log is in $logs." >&2
    kill -HUP "$command" # A shell would ignore anything else.
    exit 1
  fi
  return "$status"
}

reach() {
  until curl --silent --fail --output /dev/null "$1"; do sleep 1; done
}

ask() {
  curl --silent --show-error --fail-with-body http://127.0.0.1:8000/v1/completions \
    --header 'Content-Type: application/json' --write-out '\n' \
    --data '{"model": "'"$model"'", "prompt": "The capital of France is", "temperature": 0}'
}

echo "Starting the servers. Their logs are in $logs." >&2
serve prefill kv_producer 0 8100
serve decode kv_consumer 1 8200
while_serving reach http://127.0.0.1:8100/health
while_serving reach http://127.0.0.1:8200/health

[[ $layerwise == true ]] && proxy=proxy_layerwise || proxy=proxy
python "$examples/disaggregated_prefill_v1/load_balance_${proxy}_server_example.py" \
  --host=127.0.0.1 --port=8000 --prefiller-hosts=127.0.0.1 --prefiller-ports=8100 \
  --decoder-hosts=127.0.0.1 --decoder-ports=8200 >"$logs/proxy.log" 2>&1 &
names[$!]=proxy
while_serving reach http://127.0.0.1:8000/healthcheck

while_serving "${@:-ask}"
