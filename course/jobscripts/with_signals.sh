# Run a command, and pass Slurm's signals on to it. Slurm signals only the process that it started, and a shell
# script in between, such as some centres' `python`, would be killed by them. So this sends them past every shell.
(trap "" USR1; exec "$@") <&0 &
program=$!
pass_on() {
    pid=$program
    while [[ $(readlink "/proc/$pid/exe") =~ /(ba|da|z)?sh$ ]] && child=$(pgrep -nP "$pid"); do pid=$child; done
    kill -"$1" "$pid"
}
trap "pass_on USR1" USR1
trap "pass_on TERM" TERM
while kill -0 "$program" 2>/dev/null; do wait "$program"; done # a signal ends a wait early
wait "$program"
