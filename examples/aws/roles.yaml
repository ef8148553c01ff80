# The two instance profiles that cluster.yaml names. docs/clusters.md has the command that creates them.
AWSTemplateFormatVersion: "2010-09-09"
Description: Instance profiles for the head and the workers of a hachimi-ray cluster

Parameters:
  Bucket:
    Type: String
    Description: The name of the bucket that holds the inputs and the stores

Resources:
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: hachimi-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: hachimi-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}

  Autoscaling:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: hachimi-autoscaling
      Roles: [{Ref: HeadRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["ec2:Describe*", "ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"]
            Resource: "*"
          - Effect: Allow
            Action: iam:PassRole
            Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
          # Spot instances need the role AWSServiceRoleForEC2Spot, which a new account lacks. EC2 creates it at
          # the first spot request, if the caller may.
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: "*"
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: hachimi-bucket
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetBucketLocation"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: hachimi-head
      Roles: [{Ref: HeadRole}]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: hachimi-worker
      Roles: [{Ref: WorkerRole}]
