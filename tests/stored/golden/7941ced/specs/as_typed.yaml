buffers:
  replay:
    capacity: 1,000k
    fields: {on: 84x84, no: '(3,)'}
