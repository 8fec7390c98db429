name: compose
cluster:
  worker: [worker-0:7070, worker-1:7070, worker-2:7070]
